//! Generates the slim Kubernetes messages, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/kubernetes.proto");
    let descriptors = protox::compile(["kubernetes.proto"], ["../../proto"])?;
    prost_build::Config::new().bytes(["."]).compile_fds(descriptors)?;
    Ok(())
}
