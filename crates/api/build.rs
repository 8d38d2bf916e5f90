//! Compiles the protos in pure Rust, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    const DIRECTORY: &str = "../../proto";
    const FILES: [&str; 3] = ["queues.proto", "fleet.proto", "admin.proto"];

    for file in FILES {
        println!("cargo::rerun-if-changed={DIRECTORY}/{file}");
    }
    let mut compiler = protox::Compiler::new([DIRECTORY])?;
    compiler.include_source_info(true).include_imports(true).open_files(FILES)?;
    std::fs::write(format!("{}/descriptors.bin", std::env::var("OUT_DIR")?), compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure().btree_map(".").compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
