//! The template functions that kube-burner, and its wrapper for OpenShift, add to Sprig's.

use std::net::Ipv4Addr;

use gtmpl_ng::{Func, FuncError, Value};

use super::source;
use super::sprig::{Outcome, exactly, fault, integer, length, with};

pub const FUNCTIONS: &[(&str, Func)] = &[
    ("Binomial", |args| exactly(args).and_then(|[n, k]| binomial(integer(n), integer(k))).map(Value::from)),
    ("IndexToCombination", combination),
    ("GetSubnet16", |args| with(args, |[at]| subnet(integer(at), 16))),
    ("GetSubnet24", |args| with(args, |[at]| subnet(integer(at), 24))),
    ("GetSubnet24In16", |args| with(args, |[within, at]| subnet(integer(within) << 8 | integer(at) & 0xff, 24))),
    ("GetIPAddress", addresses),
    ("ReadFile", read_file),
];

/// The number of ways to choose `k` of `n`.
fn binomial(n: i64, k: i64) -> Result<i64, FuncError> {
    if !(0..=n).contains(&k) {
        return Err(fault(format!("{k} cannot be chosen from {n}")));
    }
    let grow = |ways: i64, step: i64| i64::try_from(i128::from(ways) * i128::from(n - step) / i128::from(step + 1));
    (0..k.min(n - k)).try_fold(1, grow).map_err(|_| fault(format!("there are too many ways to choose {k} of {n}")))
}

/// The choice of `k` numbers below `n` that comes at `rank` in dictionary order. The first argument is Go's buffer.
fn combination(args: &[Value]) -> Outcome {
    let [_, mut rank, n, k] = exactly(args)?.each_ref().map(integer);
    length(n)?;
    if !(0..binomial(n, k)?).contains(&rank) {
        return Err(fault(format!("there is no way number {rank} to choose {k} of {n}")));
    }
    let (mut chosen, mut candidate) = (Vec::new(), 0);
    for to_follow in (0..k).rev() {
        while let Some(rest) = Some(rank - binomial(n - candidate - 1, to_follow)?).filter(|rest| *rest >= 0) {
            (rank, candidate) = (rest, candidate + 1);
        }
        chosen.push(candidate.into());
        candidate += 1;
    }
    Ok(Value::Array(chosen))
}

/// Subnets of each size are counted from 1.0.0.0.
fn subnet(at: i64, prefix: u32) -> String {
    format!("{}/{prefix}", Ipv4Addr::from_bits(((at as u32) << (32 - prefix)).wrapping_add(1 << 24)))
}

/// One iteration's share of a list of addresses.
fn addresses(args: &[Value]) -> Outcome {
    let [list, iteration, each] = exactly(args)?;
    let (list, each) = (list.to_string(), length(integer(each))?);
    let share: Vec<_> = list.split(' ').skip(length(integer(iteration))? * each).take(each).collect();
    if share.len() == each { Ok(share.join(" ").into()) } else { Err(fault("there are too few addresses")) }
}

fn read_file(args: &[Value]) -> Outcome {
    let [path] = exactly(args)?;
    source::read(path.to_string().as_ref()).map(Value::from).map_err(|error| fault(format!("{error:#}")))
}

#[cfg(test)]
mod tests {
    fn call(call: &str) -> anyhow::Result<String> {
        super::super::template::fill(&format!("{{{{ {call} }}}}"))
    }

    #[test]
    fn functions_give_what_kube_burner_does() {
        for (text, expected) in [
            ("Binomial 5 2", "10"),
            ("Binomial 66 33", "7219428434016265740"),
            ("IndexToCombination nil 0 3 0 | len", "0"),
            ("GetSubnet16 258", "2.2.0.0/16"),
            ("GetSubnet24 258", "1.1.2.0/24"),
            ("GetSubnet24In16 258 259", "2.2.3.0/24"),
            (r#"GetIPAddress "a b c d" 1 2"#, "c d"),
            (r#"ReadFile "Cargo.toml" | trunc 9"#, "[package]"),
        ] {
            assert_eq!(call(text).unwrap(), expected, "{text}");
        }
        for (text, fault) in [
            ("Binomial 2 3", "3 cannot be chosen from 2"),
            ("Binomial 9999999999 99999", "too many ways"),
            ("IndexToCombination nil 10 5 2", "no way number 10"),
            (r#"ReadFile "absent""#, "cannot read absent"),
        ] {
            assert!(call(text).unwrap_err().to_string().contains(fault), "{text}");
        }
    }

    #[test]
    fn combinations_come_in_dictionary_order() {
        let ranked = (0..10).map(|rank| call(&format!(r#"IndexToCombination nil {rank} 5 3 | join """#)).unwrap());
        assert_eq!(Vec::from_iter(ranked).join(" "), "012 013 014 023 024 034 123 124 134 234");
    }
}
