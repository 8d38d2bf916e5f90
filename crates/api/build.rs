//! Compiles the protos in pure Rust, so that building needs no `protoc`.

/// The messages that the admin commands print as they are. Scripts rely on the names of their fields.
const PRINTED: [&str; 12] = [
    "FailingKind",
    "FlagDifference",
    "IsolatedNamespace",
    "LoadChange",
    "ManagerLease",
    "Reconcile",
    "Reshaping",
    "ShardStatus",
    "Shortfall",
    "StalledWorker",
    "VacantRole",
    "WorkerStatus",
];

/// The fields of those that are left out.
const UNPRINTED: [&str; 2] = ["WorkerStatus.flags", "WorkerStatus.orders"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    const DIRECTORY: &str = "../../proto";
    const FILES: [&str; 3] = ["queues.proto", "fleet.proto", "admin.proto"];

    for file in FILES {
        println!("cargo::rerun-if-changed={DIRECTORY}/{file}");
    }
    let mut compiler = protox::Compiler::new([DIRECTORY])?;
    compiler.include_source_info(true).include_imports(true).open_files(FILES)?;
    std::fs::write(format!("{}/descriptors.bin", std::env::var("OUT_DIR")?), compiler.encode_file_descriptor_set())?;
    let mut builder = tonic_prost_build::configure().btree_map(".");
    for message in PRINTED {
        let attributes = r#"#[derive(serde::Serialize)] #[serde(rename_all = "camelCase")]"#;
        builder = builder.message_attribute(format!(".shoal.v1.{message}"), attributes);
    }
    for field in UNPRINTED {
        builder = builder.field_attribute(format!(".shoal.v1.{field}"), "#[serde(skip)]");
    }
    builder.compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
