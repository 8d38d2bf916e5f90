//! Serves the namespaces that have work to do ahead of the rest of a gain, so that their wait does not grow with it.

use std::{collections::BTreeMap, sync::Arc};

use shoal_cache::{Input, Ownership};

use crate::{
    authority::{Authority, ControllerId},
    cache::{Table, Tables},
    controller::Installed,
};

pub(super) fn advance(authority: &Authority, tables: &Tables, controllers: &BTreeMap<&'static str, Installed>) {
    let (listing, serial) = authority.ask(|it: &Ownership| (it.listing(), it.assignment().serial));
    if listing.is_empty() {
        return tables.busy.lock().clear();
    }
    let namespaces = tables.busy.lock().clone();
    for namespace in namespaces {
        let synced_in = |table: &Arc<Table>| table.read().synced_in(&namespace);
        let synced_to = |caches: &[Arc<Table>]| caches.iter().map(synced_in).min().unwrap_or(u64::MAX);
        tables.typed().iter().filter(|it| synced_in(it) < serial).for_each(|it| it.step(Input::Busy(&namespace)));
        let mut serials = vec![0; controllers.len() + 1];
        serials[ControllerId::ALL.0] = synced_to(tables.typed());
        // Whatever uses every kind would make up for the rest by lists of its own.
        for controller in controllers.values().filter(|controller| !controller.uses_all_kinds) {
            serials[controller.id.0] = synced_to(&controller.caches);
        }
        if serials[ControllerId::ALL.0] >= serial {
            tables.busy.lock().remove(&namespace);
        }
        for id in authority.advance_in(&namespace, serials) {
            let territory = authority.served_in(id, &namespace);
            tables.typed().iter().for_each(|table| table.replay(id, territory, Some(&namespace)));
        }
    }
}
