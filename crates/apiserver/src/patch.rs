//! Strategic merge patches, as far as shoal sends them.

use serde_json::{Map, Value};

use crate::{Status, object::items, status::Result};

const ORDER: &str = "$setElementOrder/";

/// What tells the items of a list apart, as a JSON pointer. A list that is not named here is replaced whole.
fn merge_key(list: &str) -> Option<&'static str> {
    match list {
        "conditions" => Some("/type"),
        "containers" | "initContainers" => Some("/name"),
        "finalizers" => Some(""),
        "ownerReferences" => Some("/uid"),
        _ => None,
    }
}

pub(crate) fn strategic(target: &mut Value, patch: &Value) -> Result<()> {
    let Value::Object(patch) = patch else {
        *target = patch.clone();
        return Ok(());
    };
    let mut fields = if let Value::Object(fields) = target.take() { fields } else { Map::new() };
    for (name, change) in patch.iter().filter(|(name, _)| !name.starts_with(ORDER)) {
        if name.starts_with('$') {
            return Err(Status::not_modelled(format_args!("the directive {name}")));
        }
        // A null stays until the object is pruned.
        let field = fields.entry(name).or_insert(Value::Null);
        match (change, merge_key(name)) {
            (Value::Array(changes), Some(key)) => {
                let order = patch.get(&format!("{ORDER}{name}")).unwrap_or(change);
                *field = merge_list(items(field), changes, items(order), key)?.into();
            }
            _ => strategic(field, change)?,
        }
    }
    *target = fields.into();
    Ok(())
}

/// The items that `order` names come in that order. As in upstream's `normalizeElementOrder`, each of the others stays
/// ahead of those that it was ahead of, and a new item goes as far to the front as it can.
fn merge_list(stored: &[Value], changes: &[Value], order: &[Value], key: &str) -> Result<Vec<Value>> {
    let place = |list: &[Value], item: &Value| list.iter().position(|other| other.pointer(key) == item.pointer(key));
    let mut merged = stored.to_vec();
    for change in changes {
        let index = place(&merged, change).unwrap_or(merged.len());
        merged.resize(merged.len().max(index + 1), Value::Null);
        strategic(&mut merged[index], change)?;
    }
    let (mut named, others): (Vec<_>, Vec<_>) = merged.into_iter().partition(|item| place(order, item).is_some());
    named.sort_by_key(|item| place(order, item));

    let (mut others, mut list) = (others.into_iter().peekable(), Vec::new());
    for item in named {
        list.extend(std::iter::from_fn(|| others.next_if(|other| place(stored, other) < place(stored, &item))));
        list.push(item);
    }
    list.extend(others);
    Ok(list)
}
