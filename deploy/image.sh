#!/usr/bin/env bash
# Builds shoal as one static binary for this machine's architecture, and packs it into an image in the local Docker
# engine. There is no base image, so nothing is pulled. PROFILE names another cargo profile than release.
set -euo pipefail
umask 022

if [[ $# -ne 1 || $1 == -* ]]; then
    echo "usage: [PROFILE=dev] $0 TAG" >&2
    exit 2
fi
tag=$1
profile=${PROFILE:-release}
cd "$(dirname "$0")/.."

zones=/usr/share/zoneinfo
roots=/etc/ssl/certs/ca-certificates.crt
PATH=$PATH:/usr/sbin:/sbin

# Whatever is missing should be found before the build, which takes minutes.
check() {
    local needed
    for needed in cargo docker fakeroot setcap "$zones" "$roots"; do
        if [[ $needed == /* && -e $needed ]] || type -P "$needed" >/dev/null; then continue; fi
        echo "$needed is missing: this needs Rust, Docker, and Debian's fakeroot, libcap2-bin, tzdata and ca-certificates" >&2
        exit 1
    done
    docker version >/dev/null
}

add_binary() {
    local cargo=(cargo)
    # It records the crates in the binary, where scanners find them.
    if type -P cargo-auditable >/dev/null; then cargo+=(auditable); fi
    # With --target, the flag spares procedural macros, which cannot be static.
    RUSTFLAGS="${RUSTFLAGS:-} -C target-feature=+crt-static" "${cargo[@]}" build "${selection[@]}" --profile "$profile"

    local output folder=$profile
    output=$(cargo metadata --format-version 1 --no-deps | grep -oP '"target_directory":"\K[^"]+')
    if [[ $profile == dev ]]; then folder=debug; fi
    install -D "$output/$target/$folder/shoal" "$root/usr/local/bin/shoal"
    ln -s shoal "$root/usr/local/bin/kube-controller-manager"
}

add_system_files() {
    # For a trace collector, or an API server, whose certificate is from a public CA.
    install -D -m 644 "$roots" "$root$roots"
    # For TZ. A CronJob's timeZone also has the database in the binary to fall back on.
    mkdir -p "$root$zones"
    tar -c -C "$zones" --exclude=./localtime --exclude=./posix --exclude=./right . | tar -x -C "$root$zones"
    # These two sources are part of glibc. Any other would be a shared library.
    echo "hosts: files dns" >"$root/etc/nsswitch.conf"
    # Without an entry for the user, containerd would give it root's group.
    printf '%s\n' root:x:0:0::/root:/sbin/nologin nonroot:x:65532:65532::/home/nonroot:/sbin/nologin >"$root/etc/passwd"
    printf '%s\n' root:x:0: nonroot:x:65532: >"$root/etc/group"
}

add_licences() {
    local docs=$root/usr/share/doc file name version
    install -D -m 644 LICENSE "$docs/shoal/LICENSE"
    for file in /usr/share/doc/{libc6,tzdata,ca-certificates}/copyright /usr/share/common-licenses/{LGPL-2.1,MPL-2.0}; do
        if [[ -e $file ]]; then install -D -m 644 "$file" "$root$file"; fi
    done
    file=$(rustc --print sysroot)/share/doc/rust/COPYRIGHT-library.html
    if [[ -e $file ]]; then install -D -m 644 -t "$docs/rust" "$file"; fi

    # The workspace's own crates are listed with their paths.
    cargo tree "${selection[@]}" --edges normal,no-proc-macro --prefix none --format '{p} {l}' |
        grep -vF -e '(/' -e '(*)' | sort -u >"$docs/shoal/crates.txt"
    while read -r name version _; do
        for file in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${version#v}"/{LICEN,licen,COPYING,NOTICE}*; do
            if [[ -f $file ]]; then install -D -m 644 -t "$docs/shoal/crates/$name-${version#v}" "$file"; fi
        done
    done <"$docs/shoal/crates.txt"
}

# Prints the image's one layer. Only root may set a file capability, so fakeroot pretends.
# The capability lets kube-controller-manager read kubeadm's keys: see crates/daemon/src/alias.rs.
layer() {
    fakeroot bash -e -s "$root" <<'END'
setcap cap_dac_override=p "$1/usr/local/bin/shoal"
tar -c -C "$1" --sort=name --owner=0 --group=0 --numeric-owner --xattrs --xattrs-include=security.capability etc usr
END
}

import() {
    local version change options=()
    version=$("$root/usr/local/bin/shoal" --version)
    local changes=(
        # By number, so that a kubelet can check runAsNonRoot.
        'USER 65532:65532'
        'ENV PATH=/usr/local/bin'
        'ENTRYPOINT ["/usr/local/bin/shoal"]'
        'LABEL org.opencontainers.image.title=shoal org.opencontainers.image.licenses=Apache-2.0'
        "LABEL org.opencontainers.image.version=${version##* }"
    )
    if [[ -n ${SOURCE_URL:-} ]]; then changes+=("LABEL org.opencontainers.image.source=$SOURCE_URL"); fi
    for change in "${changes[@]}"; do options+=(--change "$change"); done
    layer >"$stage/layer.tar"
    docker import "${options[@]}" "$stage/layer.tar" "$tag"
}

check
target=$(uname -m)-unknown-linux-gnu
selection=(--locked --package shoal --no-default-features --target "$target")
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
root=$stage/root

add_binary
add_system_files
add_licences
import
