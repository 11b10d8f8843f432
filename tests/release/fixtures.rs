//! Other releases, made from the built binary, and a server for them on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use rig::{Run, World};

use crate::{VERSION, dist, key_file, tree_name};

pub struct TestRelease<'a> {
    pub world: &'a World,
    pub folder: PathBuf,
    pub version: &'a str,
    pub secret_key: PathBuf,
}

impl<'a> Release<'a> {
    /// The built tree under another version, not yet signed.
    pub fn unsigned(world: &'a World, name: &str, version: &'a str) -> Self {
        let folder = world.path("releases").join(name);
        std::fs::create_dir_all(&folder).unwrap();
        world
            .command("cp")
            .arg("-a")
            .arg(dist().join(tree_name(VERSION)))
            .arg(folder.join(tree_name(version)))
            .run()
            .succeeded();
        Self { world, folder, version, secret_key: key_file("key") }
    }

    pub fn signed(self) -> Self {
        let mut sign = self.world.command(rig::project("scripts/release"));
        sign.arg("sign")
            .env("SOURCE_DATE_EPOCH", "1")
            .env("CYBORGY_DIST", &self.folder)
            .env("CYBORGY_SIGNING_KEY", &self.secret_key)
            .run()
            .succeeded();
        self
    }

    /// Runs shell code in its folder, where `$TREE` is the tree and `index` signs the tarball as it now is.
    pub fn edited(self, script: &str) -> Self {
        let index = r#"index() { sha256sum $TREE.tar.gz >SHA256SUMS; minisign -S -s "$KEY" -m SHA256SUMS -t "cyborgy $VERSION SHA256SUMS"; }"#;
        let mut shell = self.world.command("sh");
        shell.args(["-ec", &format!("{index}\n{script}")]).current_dir(&self.folder);
        shell
            .env("TREE", tree_name(self.version))
            .env("VERSION", self.version)
            .env("KEY", &self.secret_key)
            .run()
            .succeeded();
        self
    }

    pub fn moved_to(&self, folder: PathBuf) -> Self {
        Self { folder, secret_key: self.secret_key.clone(), ..*self }
    }

    pub fn tarball(&self) -> PathBuf {
        self.folder.join(format!("{}.tar.gz", tree_name(self.version)))
    }
}

/// Makes a key that no build trusts, and answers the path of its secret half.
pub fn create_untrusted_key(world: &World) -> PathBuf {
    world.ok("minisign -G -W -p ../other.pub -s ../other.key");
    world.path("other.key")
}

#[derive(Clone, Copy, PartialEq)]
pub enum DownloadBehavior {
    Complete,
    /// The connection closes halfway through a tarball.
    Truncated,
    /// It stays open there, and the file `stalled` appears in the folder.
    Stalled,
}

/// Serves `folder`, behind a redirect as GitHub does, and answers its address.
pub fn serve(folder: &Path, delivery: Delivery) -> String {
    let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), folder.to_owned());
    let address = format!("http://{}/latest", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut held = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            // A client may be killed before it has asked.
            let Some(request) = head.first() else { continue };
            let (place, name) = request.split(' ').nth(1).unwrap().rsplit_once('/').unwrap();
            let (status, body) = match std::fs::read(folder.join(name)) {
                _ if place == "/latest" => {
                    (format!("302 Found\r\nLocation: /files/{name}"), Vec::new())
                }
                Ok(body) => ("200 OK".to_owned(), body),
                Err(_) => ("404 Not Found".to_owned(), Vec::new()),
            };
            let is_whole =
                delivery == Delivery::Whole || !name.ends_with(".tar.gz") || body.is_empty();
            let _ = write!(
                stream,
                "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            );
            let _ = stream.write_all(&body[..body.len() / if is_whole { 1 } else { 2 }]);
            if !is_whole && delivery == Delivery::Stalled {
                std::fs::write(folder.join("stalled"), "").unwrap();
                held.push(stream);
            }
        }
    });
    address
}
