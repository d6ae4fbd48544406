//! Generates the wire types with `protox`, so that a build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=haltgate.proto");
    Ok(prost_build::compile_fds(protox::compile(["haltgate.proto"], ["."])?)?)
}
