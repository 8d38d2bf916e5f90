//! Serves the namespaces that have work to do ahead of the rest of a gain, so that their wait does not grow with it.

use std::{collections::BTreeMap, sync::Arc};

use shoal_cache::{Input, Ownership};

use super::serials;
use crate::{
    authority::Authority,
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
        tables.typed().iter().filter(|it| synced_in(it) < serial).for_each(|it| it.step(Input::Busy(&namespace)));
        let whole = tables.typed().iter().map(synced_in).min().unwrap_or(u64::MAX);
        // Whatever uses every kind would make up for the rest by lists of its own.
        let serials = serials(controllers, synced_in, whole, 0);
        if whole >= serial {
            tables.busy.lock().remove(&namespace);
        }
        for id in authority.advance_in(&namespace, serials) {
            let territory = authority.served_in(id, &namespace);
            tables.typed().iter().for_each(|table| table.replay(id, territory, Some(&namespace)));
        }
    }
}
