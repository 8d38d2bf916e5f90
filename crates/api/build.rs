//! Compiles the protos in pure Rust, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    const DIRECTORY: &str = "../../proto";
    const FILES: [&str; 2] = ["fleet.proto", "admin.proto"];

    for file in FILES {
        println!("cargo::rerun-if-changed={DIRECTORY}/{file}");
    }
    tonic_prost_build::configure().btree_map(".").compile_fds(protox::compile(FILES, [DIRECTORY])?)?;
    Ok(())
}
