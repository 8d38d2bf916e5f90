//! The deprecated labels of a Node, which older manifests still select by.

use shoal_runtime::TextMap;

/// Each stable label, and the beta label that copies it.
const COPIES: [(&str, &str); 2] =
    [("kubernetes.io/os", "beta.kubernetes.io/os"), ("kubernetes.io/arch", "beta.kubernetes.io/arch")];

/// The beta labels that are missing or wrong, each with its right value.
pub(super) fn outdated(labels: &TextMap) -> impl Iterator<Item = (&'static str, &str)> {
    COPIES
        .into_iter()
        .filter_map(|(stable, beta)| Some((beta, labels.get(stable)?)))
        .filter(|&(beta, value)| labels.get(beta) != Some(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stable_label_is_the_source() {
        let labels = TextMap::from([
            ("kubernetes.io/os", "linux"),
            ("beta.kubernetes.io/os", "windows"),
            ("beta.kubernetes.io/arch", "arm64"),
        ]);
        assert_eq!(outdated(&labels).collect::<Vec<_>>(), [("beta.kubernetes.io/os", "linux")]);
    }
}
