//! Creation, which makes at most one object however often a reply is lost.

use std::sync::Arc;

use http::Method;
use serde::Serialize;
use shoal_sharding::Class;

use super::{Api, Priority};
use crate::{
    Decode, Error, Meta, Result, Text,
    authority::Tracked,
    client::{JSON, Request},
};

/// The server's own alphabet and lengths for generated names: no vowels, so no words, and 63 characters in all.
const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
const SUFFIX_LENGTH: usize = 5;
const LONGEST_PREFIX: usize = 58;

impl<K: Decode> Api<'_, K> {
    /// Creates an object. `fields` holds everything beside its type and metadata, such as `{"spec": ...}`.
    ///
    /// An object of a [labelled](crate::Resource::LABELLED) kind gets its slot label. If `meta` has only a
    /// `generate_name`, the name is chosen here, so that a retry cannot make a second object.
    pub async fn create(&self, mut meta: Meta, fields: &(impl Serialize + Sync)) -> Result<Arc<K>> {
        let mut write = self.session.begin()?;
        if !meta.name.is_empty() {
            return self.post(&mut write, &mut meta, fields).await.map_err(|error| match error.is_already_exists() {
                true => self.behind(error, meta.key(), None),
                false => error,
            });
        }

        let origin = self.kind.path(&meta.namespace, &meta.generate_name, "");
        let inherited = write.take_name(&origin);
        write.in_doubt = inherited.is_some();
        meta.name = inherited.clone().unwrap_or_else(|| generate_name(&meta.generate_name));
        let result = match self.post(&mut write, &mut meta, fields).await {
            Err(error) if error.is_already_exists() && write.in_doubt => self.recover(&mut write, &meta).await,
            Err(error) if error.is_already_exists() => Err(Error::stale("a random name was taken")),
            created => return created.inspect_err(|_| keep_if_in_doubt(&write, origin, meta.name)),
        };
        keep_if_in_doubt(&write, origin, meta.name);
        match result {
            // An earlier reconcile made this object, so the present one may have counted it already.
            Ok(_) if inherited.is_some() => Err(Error::stale("an earlier create had succeeded")),
            result => result,
        }
    }

    async fn post(&self, write: &mut Tracked<'_>, meta: &mut Meta, fields: &(impl Serialize + Sync)) -> Result<Arc<K>> {
        // Our label would keep it from inheriting any.
        let stays_bare = self.kind.inherits_labels() && meta.labels.is_empty();
        let label = self.table.as_ref().filter(|_| !stays_bare).and_then(|table| table.source.slot_label.clone());
        let labelled = label
            .and_then(|label| Some((label, meta.locate(self.kind, &self.session.writer.authority.layout()).label()?)));
        meta.slot_labels = labelled.map(|(label, slot)| (label, slot.to_string())).into_iter().collect();

        let path = self.kind.path(&meta.namespace, "", "");
        let request = Request::new(Method::POST, path, self.wire().accept()).body(JSON, &self.body(meta, fields))?;
        let priority = self.priority(if self.kind.class() == Class::Pod { Priority::Urgent } else { Priority::Normal });
        self.take_in(&self.session.send(write, &request, priority, &meta.namespace).await?)
    }

    /// Fetches what an attempt created whose reply was lost.
    async fn recover(&self, write: &mut Tracked<'_>, meta: &Meta) -> Result<Arc<K>> {
        let key = meta.key();
        let payload =
            self.session.read(&key.namespace, self.session.writer.client.fetch(self.kind, self.wire(), &key)).await?;
        write.in_doubt = false;
        self.take_in(&payload.ok_or_else(|| Error::stale("a new object is gone already"))?)
    }
}

fn keep_if_in_doubt(write: &Tracked, origin: String, name: Text) {
    if write.in_doubt {
        write.leave_name(origin, name);
    }
}

fn generate_name(prefix: &str) -> Text {
    let mut rng = shoal_seams::rng();
    let suffix = std::iter::repeat_with(|| char::from(ALPHABET[rng.usize(..ALPHABET.len())]));
    prefix.chars().take(LONGEST_PREFIX).chain(suffix.take(SUFFIX_LENGTH)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generated_name_fits_a_host_name() {
        let name = generate_name("web-");
        assert!(name.len() == 9 && name.strip_prefix("web-").unwrap().bytes().all(|byte| ALPHABET.contains(&byte)));
        assert_eq!(generate_name(&"a".repeat(200)).len(), 63);
    }
}
