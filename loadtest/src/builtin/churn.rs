//! Replaces the oldest namespace with a new one, over and over. No name comes back, so whatever is kept by name leaks.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Scene;
use crate::workload::App;

impl Scene<'_> {
    pub(super) async fn churn(&mut self) -> Result<()> {
        let (mut apps, duration) = (self.apps.clone(), Duration::from_secs(self.options.duration.into()));
        let cycles = async {
            let start = Instant::now();
            while let Some(oldest) =
                apps.first().map(|app| app.namespace.clone()).filter(|_| start.elapsed() < duration)
            {
                let namespace = format!("load-{:x}", fastrand::u32(..));
                let heirs = apps.extract_if(.., |app| app.namespace == oldest);
                let heirs: Vec<_> = heirs.map(|app| App { namespace: namespace.clone(), ..app }).collect();
                let arrive = async {
                    self.stage.target.create_namespace(&namespace).await?;
                    self.create(&heirs, &self.images[1]).await?;
                    self.roll(&heirs, &self.images[0]).await
                };
                tokio::try_join!(arrive, self.stage.target.remove_namespaces(|name| name == oldest))?;
                apps.extend(heirs);
            }
            Ok(())
        };
        self.stage.phase("churn", cycles).await?;
        self.apps = apps;
        self.confirm(&self.apps, &self.images[0])
    }
}
