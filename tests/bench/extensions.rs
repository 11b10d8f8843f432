//! Registering a large API, and what a tunnel adds.

use std::io::Write;
use std::time::Instant;

use rig::{Origin, Server, World};
use serde_json::{Map, Value, json};

use crate::Target;
use crate::timing::{medians, time_to_exit};

const OPERATIONS: usize = 2000;
const GIGABYTE: usize = 1_000_000_000;

pub fn measure() -> Vec<Target> {
    [registration()].into_iter().chain(tunnel()).collect()
}

fn registration() -> Target {
    let (world, words) = (World::embedded(), |n: usize, count: usize| {
        Vec::from_iter((0..count).map(|at| format!("word{}", (n * 31 + at * 7) % 3000))).join(" ")
    });
    let reference =
        |n: usize| json!({"$ref": format!("#/components/schemas/Thing{}", n % OPERATIONS)});
    let schema = |n: usize| {
        let fields = (0..20).map(|field| {
            (
                format!("field{field}"),
                json!({"type": "string", "description": words(n + field, 17)}),
            )
        });
        json!({
            "type": "object",
            "properties": Map::from_iter(fields.chain([
                ("parent".to_owned(), reference(n)),
                ("next".to_owned(), reference(n + 1)),
            ])),
        })
    };
    let path = |n: usize| {
        json!({
            "put": {
                "summary": words(n, 6),
                "description": words(n, 100),
                "requestBody": {"content": {"application/json": {"schema": reference(n)}}},
            }
        })
    };
    let each = |name: &dyn Fn(usize) -> String, value: &dyn Fn(usize) -> Value| {
        Map::from_iter((0..OPERATIONS).map(|n| (name(n), value(n))))
    };
    let document = json!({"openapi": "3.0.3", "servers": [{"url": "https://api.example"}],
    "paths": each(&|n| format!("/things{n}/{{id}}"), &path), "components": {
        "schemas": each(&|n| format!("Thing{n}"), &schema)
    }});
    let megabytes =
        world.write("app/api.json", document.to_string()).metadata().unwrap().len() as f64 / 1e6;

    let tools = || world.mcp().request("tools/list", json!({})).to_string().len();
    let (before, time) =
        (tools(), time_to_exit(world.line("cyborgy apis add big --spec api.json")));
    Target {
        measure: format!("Registering {OPERATIONS} operations, {megabytes:.1} MB"),
        ours: format!("{time:.0} ms"),
        peer: format!("`tools/list`: {before} bytes before, {} after", tools()),
        target: "2 s",
        is_met: time < 2000.0 && megabytes >= 10.0 && before == tools(),
    }
}

fn tunnel() -> [Target; 2] {
    let program = Origin::start(|request, stream| {
        let Some(megabytes) =
            request.split(' ').nth(1).and_then(|path| path[1..].parse::<usize>().ok())
        else {
            return Origin::reply(stream, "200 OK", "hello");
        };
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", megabytes * 1_000_000)?;
        let megabyte = vec![0; 1_000_000];
        (0..megabytes).try_for_each(|_| stream.write_all(&megabyte))
    });
    let server = Server::start();
    let tunnel = server.world.tunnel(&format!("{} --public", program.port));
    let time = |request: &dyn Fn() -> rig::http::Answer| {
        let started = Instant::now();
        assert_eq!(request().body, "hello");
        started.elapsed().as_secs_f64() * 1000.0
    };
    let times = medians(|| {
        vec![
            time(&|| rig::http::send("GET", &program.url(), &[], "")),
            time(&|| tunnel.send(&server, "GET", "/", &[], "")),
        ]
    });

    // Seconds, and the peak resident MiB of the server and the opener together.
    let download = |bytes: usize| {
        let started = Instant::now();
        assert!(
            std::io::copy(
                &mut tunnel.stream(&server, &format!("/{}", bytes / 1_000_000)),
                &mut std::io::sink()
            )
            .unwrap()
                > bytes as u64
        );
        (
            started.elapsed().as_secs_f64(),
            [server.process.id(), tunnel.process.id()]
                .map(crate::timing::peak_mebibytes)
                .iter()
                .sum::<f64>(),
        )
    };
    let ((_, after_a_tenth), (seconds, peak)) = (download(GIGABYTE / 10), download(GIGABYTE));
    [
        Target {
            measure: "A request through a tunnel".to_owned(),
            ours: format!("{:.2} ms", times[1]),
            peer: format!("straight to the port: {:.2} ms", times[0]),
            target: "2 ms more",
            is_met: times[1] - times[0] < 2.0,
        },
        Target {
            measure: "1 GB through a tunnel, and both ends' peak RSS".to_owned(),
            ours: format!("{seconds:.1} s, {peak:.1} MiB"),
            peer: format!("after 100 MB: {after_a_tenth:.1} MiB"),
            target: "no more than a quarter more",
            is_met: peak < 1.25 * after_a_tenth,
        },
    ]
}
