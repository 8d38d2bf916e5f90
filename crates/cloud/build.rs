//! Compiles the proto in pure Rust, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/cloud.proto");
    let descriptors = protox::compile(["cloud.proto"], ["../../proto"])?;
    Ok(tonic_prost_build::configure().btree_map(".").compile_fds(descriptors)?)
}
