//! Generates the protobuf messages, the gRPC clients, and the signature of each method that the
//! agent serves. protox stands in for protoc, so the build needs only Rust and a C compiler.
//!
//! No servers are generated: `src/api` routes calls as bytes, so that it can forward them.

use std::{error::Error, fs};

use prost_build::{Config, Service, ServiceGenerator};

/// The one package that the agent only calls.
const ETCD_PACKAGE: &str = "etcdserverpb";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = Vec::new();
    for entry in fs::read_dir("proto")? {
        files.push(entry?.path());
    }
    files.sort();

    let clients = tonic_prost_build::configure()
        .build_server(false)
        .build_transport(false)
        .service_generator();
    Config::new()
        .service_generator(Box::new(Generator { clients }))
        .compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}

struct Generator {
    clients: Box<dyn ServiceGenerator>,
}

impl ServiceGenerator for Generator {
    fn generate(&mut self, service: Service, code: &mut String) {
        if service.package != ETCD_PACKAGE {
            code.push_str(&signatures(&service));
        }
        self.clients.generate(service, code);
    }

    fn finalize(&mut self, code: &mut String) {
        self.clients.finalize(code);
    }
}

/// A constant for each method, such as `MachineService::REBOOT`, with its path and its types.
fn signatures(service: &Service) -> String {
    let side = |message: &str, is_stream: bool| {
        if is_stream {
            format!("crate::rpc::StreamOf<{message}>")
        } else {
            message.to_owned()
        }
    };
    let mut constants = String::new();
    for method in &service.methods {
        let name = method.name.to_uppercase();
        let request = side(&method.input_type, method.client_streaming);
        let reply = side(&method.output_type, method.server_streaming);
        let path = format!(
            "/{}.{}/{}",
            service.package, service.proto_name, method.proto_name
        );
        constants.push_str(&format!(
            "pub const {name}: crate::rpc::Signature<{request}, {reply}> = \
             crate::rpc::Signature::at({path:?});\n"
        ));
    }
    let name = &service.name;
    format!("pub enum {name} {{}}\nimpl {name} {{\n{constants}}}\n")
}
