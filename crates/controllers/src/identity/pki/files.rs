//! An authority whose two files may be replaced while it runs.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Authority, FlagFile, authority::Issuer};
use crate::settings::FlagError;

pub(crate) struct AuthorityFiles {
    certificate: FlagFile,
    key: FlagFile,
    /// What the files held when they last made a pair, and that pair.
    loaded: Mutex<([Vec<u8>; 2], Arc<Authority>)>,
}

impl AuthorityFiles {
    pub(in crate::identity) fn open(certificate: FlagFile, key: FlagFile) -> Result<Self, FlagError> {
        let texts = [certificate.read()?, key.read()?];
        let authority = parse([&certificate, &key], &texts)?;
        Ok(Self { certificate, key, loaded: Mutex::new((texts, authority)) })
    }

    /// The pair that the files hold now. While they hold none, as between two renames, it is the last that they did.
    ///
    /// This blocks on the file system. Reading two small files costs less than the signature that follows.
    pub(crate) fn current(&self) -> Arc<Authority> {
        if let Err(error) = self.reload() {
            tracing::warn!(%error, "signing with the previous key");
        }
        self.loaded.lock().1.clone()
    }

    fn reload(&self) -> Result<(), FlagError> {
        let mut loaded = self.loaded.lock();
        let texts = [self.certificate.read()?, self.key.read()?];
        if texts != loaded.0 {
            let authority = parse([&self.certificate, &self.key], &texts)?;
            tracing::info!(file = ?self.certificate.path, "loaded a new signing key");
            *loaded = (texts, authority);
        }
        Ok(())
    }
}

fn parse([certificate, key]: [&FlagFile; 2], texts: &[Vec<u8>; 2]) -> Result<Arc<Authority>, FlagError> {
    let issuer = Issuer::from_pem(&texts[0]).map_err(|problem| certificate.refuse(problem))?;
    Authority::new(issuer, &texts[1]).map(Arc::new).map_err(|problem| key.refuse(problem))
}
