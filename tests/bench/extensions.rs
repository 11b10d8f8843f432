//! Measures the time to register a large API, and the latency and memory that a tunnel adds.

use std::io::{self, Write};
use std::net::TcpStream;
use std::time::Instant;

use rig::http::HttpResponse;
use rig::{MockHttpServer, Server, Tunnel, World};
use serde_json::{Map, Value, json};

use crate::Target;
use crate::timing::{medians, peak_memory_mib, time_ms, time_to_exit_ms};

/// The number of operations, and also of schemas, in the generated API.
const OPERATION_COUNT: usize = 2000;
const FIELDS_PER_SCHEMA: usize = 20;
/// The number of different words in the descriptions of the generated API.
const VOCABULARY_SIZE: usize = 3000;
const MEGABYTE: usize = 1_000_000;
const GIGABYTE: usize = 1_000_000_000;

/// Runs the API and tunnel benchmarks.
pub fn measure() -> Vec<Target> {
    let mut targets = vec![measure_api_registration()];
    targets.extend(measure_tunnel());
    targets
}

/// Times `apis add` for a large document, and checks that the MCP tool list does not grow.
fn measure_api_registration() -> Target {
    let world = World::with_local_store();
    let spec_path = world.write("app/api.json", large_openapi_document().to_string());
    let megabytes = spec_path.metadata().unwrap().len() as f64 / MEGABYTE as f64;

    let tool_list_bytes = || world.connect_mcp().request("tools/list", json!({})).to_string().len();
    let bytes_before = tool_list_bytes();
    let elapsed_ms = time_to_exit_ms(world.command_line("cyborgy apis add big --spec api.json"));
    let bytes_after = tool_list_bytes();
    Target {
        description: format!("Registering {OPERATION_COUNT} operations, {megabytes:.1} MB"),
        result: format!("{elapsed_ms:.0} ms"),
        compared_with: format!("`tools/list`: {bytes_before} bytes before, {bytes_after} after"),
        target: "2 s",
        is_met: elapsed_ms < 2000.0 && megabytes >= 10.0 && bytes_before == bytes_after,
    }
}

fn large_openapi_document() -> Value {
    let mut paths = Map::new();
    let mut schemas = Map::new();
    for index in 0..OPERATION_COUNT {
        paths.insert(format!("/things{index}/{{id}}"), path_item(index));
        schemas.insert(format!("Thing{index}"), schema(index));
    }
    json!({
        "openapi": "3.0.3",
        "servers": [{"url": "https://api.example"}],
        "paths": paths,
        "components": {"schemas": schemas},
    })
}

/// Returns an OpenAPI path with one operation, whose request body has the schema number `index`.
fn path_item(index: usize) -> Value {
    json!({
        "put": {
            "summary": filler_text(index, 6),
            "description": filler_text(index, 100),
            "requestBody": {"content": {"application/json": {"schema": schema_ref(index)}}},
        }
    })
}

/// Returns the schema number `index`, which refers both to itself and to the next schema.
fn schema(index: usize) -> Value {
    let mut properties = Map::new();
    for field in 0..FIELDS_PER_SCHEMA {
        let property = json!({"type": "string", "description": filler_text(index + field, 17)});
        properties.insert(format!("field{field}"), property);
    }
    properties.insert("parent".to_owned(), schema_ref(index));
    properties.insert("next".to_owned(), schema_ref(index + 1));
    json!({"type": "object", "properties": properties})
}

fn schema_ref(index: usize) -> Value {
    json!({"$ref": format!("#/components/schemas/Thing{}", index % OPERATION_COUNT)})
}

/// Returns `word_count` generated words. The same `seed` always gives the same words.
fn filler_text(seed: usize, word_count: usize) -> String {
    let words: Vec<String> = (0..word_count)
        .map(|position| format!("word{}", (seed * 31 + position * 7) % VOCABULARY_SIZE))
        .collect();
    words.join(" ")
}

/// Measures the latency of a request through a tunnel, and the memory used for a large download.
fn measure_tunnel() -> [Target; 2] {
    let origin = MockHttpServer::start(serve_origin_request);
    let server = Server::start();
    let tunnel = server.world.open_tunnel(&format!("{} --public", origin.port));

    let request_ms =
        |request: &dyn Fn() -> HttpResponse| time_ms(|| assert_eq!(request().body, "hello"));
    let median_ms = medians(|| {
        vec![
            request_ms(&|| rig::http::send("GET", &origin.url(), &[], "")),
            request_ms(&|| tunnel.send(&server, "GET", "/", &[], "")),
        ]
    });
    let direct_ms = median_ms[0];
    let tunnel_ms = median_ms[1];

    let small = download(&server, &tunnel, GIGABYTE / 10);
    let large = download(&server, &tunnel, GIGABYTE);
    [
        Target {
            description: "A request through a tunnel".to_owned(),
            result: format!("{tunnel_ms:.2} ms"),
            compared_with: format!("straight to the port: {direct_ms:.2} ms"),
            target: "2 ms more",
            is_met: tunnel_ms - direct_ms < 2.0,
        },
        Target {
            description: "1 GB through a tunnel, and both ends' peak RSS".to_owned(),
            result: format!("{:.1} s, {:.1} MiB", large.seconds, large.peak_mib),
            compared_with: format!("after 100 MB: {:.1} MiB", small.peak_mib),
            target: "no more than a quarter more",
            is_met: large.peak_mib < 1.25 * small.peak_mib,
        },
    ]
}

/// Responds to a request for `/N` with N megabytes, and to any other request with "hello".
fn serve_origin_request(request: &str, stream: &mut TcpStream) -> io::Result<()> {
    let path = request.split(' ').nth(1);
    let Some(megabytes) = path.and_then(|path| path[1..].parse::<usize>().ok()) else {
        return MockHttpServer::reply(stream, "200 OK", "hello");
    };
    write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", megabytes * MEGABYTE)?;
    let chunk = vec![0; MEGABYTE];
    for _ in 0..megabytes {
        stream.write_all(&chunk)?;
    }
    Ok(())
}

/// The cost of a download through a tunnel.
struct DownloadStats {
    seconds: f64,
    /// The sum of the peak resident memory of the server and of the `tunnel open` process.
    peak_mib: f64,
}

/// Downloads `bytes` through the tunnel, and discards them.
fn download(server: &Server, tunnel: &Tunnel, bytes: usize) -> DownloadStats {
    let started = Instant::now();
    let mut response = tunnel.stream(server, &format!("/{}", bytes / MEGABYTE));
    let received_bytes = io::copy(&mut response, &mut io::sink()).unwrap();
    // The count includes the response's headers.
    assert!(received_bytes > bytes as u64);
    DownloadStats {
        seconds: started.elapsed().as_secs_f64(),
        peak_mib: peak_memory_mib(server.process.id()) + peak_memory_mib(tunnel.process.id()),
    }
}
