//! No modules of a crate of the product that have the same parent import each other in a circle.
//!
//! A module counts with all that is below it, and a name that its parent imports counts as the module's that it comes
//! from. Tests may import what they like.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// The folders of `crates/` that are not shipped.
const TEST_CRATES: [&str; 5] = ["apiserver", "conformance", "kubeadm", "simulation", "testbed"];

/// Such as `["admin", "doctor"]`. The crate's root is empty.
type ModulePath = Vec<String>;

/// The code of each module of a crate, as words and punctuation.
type Modules = BTreeMap<ModulePath, Vec<String>>;

fn read_modules(folder: &Path, parent: &[String], modules: &mut Modules) {
    for entry in fs::read_dir(folder).expect("the checkout can be read").flatten() {
        let file = entry.path();
        let name = file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let module = match name.as_str() {
            "tests" | "testing" => continue,
            "lib" | "main" | "mod" => parent.to_vec(),
            _ => [parent, &[name]].concat(),
        };
        if file.is_dir() {
            read_modules(&file, &module, modules);
        } else if file.extension().is_some_and(|extension| extension == "rs") {
            modules.insert(module, tokens(&fs::read_to_string(file).expect("Rust is UTF-8")));
        }
    }
}

/// Leaves out comments and tests. rustfmt ends each outermost item at the start of a line.
fn tokens(source: &str) -> Vec<String> {
    let (mut in_test, mut tokens) = (false, Vec::new());
    for line in source.lines() {
        in_test |= ["#[cfg(test)]", "#[test]", "#[tokio::test"].iter().any(|mark| line.starts_with(mark));
        if in_test {
            in_test = line.starts_with(' ') || !line.ends_with([';', '}']);
            continue;
        }
        let code = line.split("//").next().unwrap_or_default().replace("::", "§");
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let spaced: String = code.chars().map(|c| if is_word(c) { c.into() } else { format!(" {c} ") }).collect();
        tokens.extend(spaced.split_whitespace().map(|token| token.replace('§', "::")));
    }
    tokens
}

/// Every path that the code spells, with `a::{b, c}` as `a::b` and `a::c`.
fn paths(tokens: &[String]) -> Vec<ModulePath> {
    let (mut paths, mut prefixes, mut path) = (Vec::new(), Vec::new(), Vec::new());
    for (at, token) in tokens.iter().enumerate() {
        let continues = at > 0 && tokens[at - 1] == "::";
        match token.as_str() {
            "::" | "," => {}
            "{" if continues => prefixes.push(path.clone()),
            "}" => drop(prefixes.pop()),
            _ => {
                if !continues {
                    path = prefixes.last().cloned().unwrap_or_default();
                }
                path.push(token.clone());
                if path.len() > 1 && tokens.get(at + 1).is_none_or(|next| next != "::") {
                    paths.push(path.clone());
                }
            }
        }
    }
    paths
}

/// The child of `parent` from which that has `name`.
fn home_of(modules: &Modules, parent: &[String], name: &String) -> Option<String> {
    paths(modules.get(parent)?).into_iter().find_map(|path| {
        let is_parent = |segment: &&String| *segment == "self" || (*segment == "crate" && parent.is_empty());
        let (child, last) = (path.iter().find(|segment| !is_parent(segment))?, path.last()?);
        let code = modules.get(&[parent, std::slice::from_ref(child)].concat())?;
        let is_offered = || code.split(|it| it == ";").any(|item| item.contains(name) && item.contains(&"pub".into()));
        (last == name || (last == "*" && is_offered())).then(|| child.clone())
    })
}

/// The module that defines what `path` names in `module`, if the path begins with `crate` or `super`.
fn resolve(modules: &Modules, module: &[String], path: &[String]) -> Option<ModulePath> {
    let (mut home, rest) = match path.iter().take_while(|segment| *segment == "super").count() {
        0 => (Vec::new(), path.strip_prefix(&["crate".to_owned()])?),
        levels => (module[..module.len().checked_sub(levels)?].to_vec(), &path[levels..]),
    };
    for name in rest {
        while !modules.contains_key(&[&home, std::slice::from_ref(name)].concat()) {
            let Some(child) = home_of(modules, &home, name) else { return Some(home) };
            home.push(child);
        }
        home.push(name.clone());
    }
    Some(home)
}

/// Each import that lies on a circle, as `from -> to`.
fn circles(modules: &Modules) -> Vec<String> {
    let mut imports = BTreeSet::new();
    for (from, code) in modules {
        for to in paths(code).iter().filter_map(|path| resolve(modules, from, path)) {
            let fork = from.iter().zip(&to).position(|(ours, theirs)| ours != theirs);
            imports.extend(fork.map(|at| [from, &to].map(|module| module[..=at].join("::"))));
        }
    }
    let leads = |from: &String, to: &String| {
        let (mut seen, mut frontier) = (BTreeSet::new(), vec![from]);
        while let Some(module) = frontier.pop() {
            frontier.extend(imports.iter().filter(|[from, to]| from == module && seen.insert(to)).map(|[_, to]| to));
        }
        seen.contains(to)
    };
    imports.iter().filter(|[from, to]| leads(to, from)).map(|[from, to]| format!("{from} -> {to}")).collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut found = Vec::new();
    for folder in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).unwrap().flatten() {
        let (name, mut modules) = (folder.file_name().into_string().unwrap(), Modules::new());
        if !TEST_CRATES.contains(&name.as_str()) {
            read_modules(&folder.path().join("src"), &[], &mut modules);
            found.extend(circles(&modules).into_iter().map(|import| format!("{name}: {import}")));
        }
    }
    assert!(found.is_empty(), "these imports form circles:\n{}", found.join("\n"));
}

#[test]
fn a_circle_is_found_through_groups_parents_and_re_exports_but_not_through_tests() {
    let circles_with = |last: &str| {
        let sources = [
            ("", "pub use b::{Bee, Other};\npub use c::*;"),
            ("a", "use crate::{\n    d::{self, Dee},\n    Bee,\n};"),
            ("b", "mod inner;"),
            ("b inner", "fn f() { super::super::Sea::new() }"),
            ("c", &format!("pub struct Sea;\n{last}")),
            ("d", "// crate::a::Ay"),
        ];
        circles(&sources.map(|(path, code)| (path.split_whitespace().map(Into::into).collect(), tokens(code))).into())
    };
    assert_eq!(circles_with("use super::a::Ay;"), ["a -> b", "b -> c", "c -> a"]);
    assert!(circles_with("#[cfg(test)]\nmod tests {\n    use crate::a::Ay;\n}").is_empty());
}

#[test]
fn a_circle_is_found_among_nested_modules_but_not_with_their_parent() {
    let circles_with = |last: &str| {
        let sources = [
            ("", "pub use outer::Ay;"),
            ("outer", "pub use a::Ay;\nuse b::Bee;\nstruct Own;"),
            ("outer a", "use super::{Bee, Own};"),
            ("outer b", last),
        ];
        circles(&sources.map(|(path, code)| (path.split_whitespace().map(Into::into).collect(), tokens(code))).into())
    };
    assert_eq!(circles_with("use crate::Ay;"), ["outer::a -> outer::b", "outer::b -> outer::a"]);
    assert!(circles_with("use super::Own;").is_empty());
}
