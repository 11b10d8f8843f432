//! Builds other releases from the release under test, and serves them over HTTP on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use rig::{RunExt, World};

use crate::{VERSION, dist, key_file, tree_name};

/// A copy of the release under test, which a test can give another version, modify and sign.
pub struct TestRelease<'a> {
    /// The machine on which the release is edited and signed.
    pub world: &'a World,
    /// The directory that holds the release's unpacked tree and, after signing, its tarball and
    /// `SHA256SUMS`.
    pub folder: PathBuf,
    /// The version that the release claims to be.
    pub version: &'a str,
    /// The path of the minisign key that signs the release.
    pub secret_key: PathBuf,
}

impl<'a> TestRelease<'a> {
    /// Copies the unpacked tree of the release under test to `releases/{name}`, under the given
    /// version. The copy has yet to be signed.
    pub fn unsigned(world: &'a World, name: &str, version: &'a str) -> Self {
        let folder = world.path("releases").join(name);
        std::fs::create_dir_all(&folder).unwrap();
        let original_tree = dist().join(tree_name(VERSION));
        let copied_tree = folder.join(tree_name(version));
        world.command("cp").arg("-a").arg(original_tree).arg(copied_tree).run().assert_success();
        Self { world, folder, version, secret_key: key_file("key") }
    }

    /// Packs and signs the release with `scripts/release sign`.
    pub fn signed(self) -> Self {
        let mut sign = self.world.command(rig::repo_path("scripts/release"));
        sign.arg("sign");
        sign.env("SOURCE_DATE_EPOCH", "1");
        sign.env("CYBORGY_DIST", &self.folder);
        sign.env("CYBORGY_SIGNING_KEY", &self.secret_key);
        sign.run().assert_success();
        self
    }

    /// Runs a shell script in the release's folder.
    ///
    /// In the script, `$TREE` is the name of the unpacked tree, `$VERSION` is the version, and
    /// `$KEY` is the path of the secret key. The shell function `index` writes and signs a new
    /// `SHA256SUMS` for the tarball's current content.
    pub fn edited(self, script: &str) -> Self {
        let index_function = concat!(
            "index() { sha256sum $TREE.tar.gz >SHA256SUMS; ",
            r#"minisign -S -s "$KEY" -m SHA256SUMS -t "cyborgy $VERSION SHA256SUMS"; }"#,
        );
        let mut shell = self.world.command("sh");
        shell.args(["-ec", &format!("{index_function}\n{script}")]).current_dir(&self.folder);
        shell.env("TREE", tree_name(self.version));
        shell.env("VERSION", self.version);
        shell.env("KEY", &self.secret_key);
        shell.run().assert_success();
        self
    }

    /// Returns the same release, located in `folder`. The caller must copy the files there.
    pub fn moved_to(&self, folder: PathBuf) -> Self {
        Self { folder, secret_key: self.secret_key.clone(), ..*self }
    }

    /// Returns the path of the release's tarball.
    pub fn tarball(&self) -> PathBuf {
        self.folder.join(format!("{}.tar.gz", tree_name(self.version)))
    }
}

/// Generates a key pair that no build trusts, as `other.key` and `other.pub` in the world's root.
/// Returns the path of the secret key.
pub fn create_untrusted_key(world: &World) -> PathBuf {
    world.run_ok("minisign -G -W -p ../other.pub -s ../other.key");
    world.path("other.key")
}

/// The way in which [`serve`] delivers a tarball. It always delivers other files in full.
#[derive(Clone, Copy, PartialEq)]
pub enum DownloadBehavior {
    /// The server sends the whole tarball.
    Complete,
    /// The server closes the connection halfway through the tarball.
    Truncated,
    /// The server stops halfway through the tarball, but keeps the connection open. It then creates
    /// the file `stalled` in the served folder, which a test can wait for.
    Stalled,
}

/// Serves the files in `folder` from a background thread, and returns their base URL. As on GitHub,
/// each request under that URL is first redirected.
pub fn serve(folder: &Path, behavior: DownloadBehavior) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let folder = folder.to_owned();
    let base_url = format!("http://{}/latest", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        // Dropping a stream would close it, so the stalled ones are kept here.
        let mut stalled_streams = Vec::new();
        for mut stream in listener.incoming().flatten() {
            // A client may be killed before it has sent its request.
            let Some(path) = read_request_path(&stream) else { continue };
            let (status, body) = response_for(&folder, &path);
            let is_tarball = path.ends_with(".tar.gz") && !body.is_empty();
            let is_cut_short = is_tarball && behavior != DownloadBehavior::Complete;
            let bytes_to_send = if is_cut_short { body.len() / 2 } else { body.len() };

            let _ = write!(
                stream,
                "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            );
            let _ = stream.write_all(&body[..bytes_to_send]);
            if is_cut_short && behavior == DownloadBehavior::Stalled {
                std::fs::write(folder.join("stalled"), "").unwrap();
                stalled_streams.push(stream);
            }
        }
    });
    base_url
}

/// Reads an HTTP request up to the end of its headers, and returns its path. Returns `None` if the
/// client sent nothing.
fn read_request_path(stream: &TcpStream) -> Option<String> {
    let head: Vec<_> = BufReader::new(stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let request_line = head.first()?;
    Some(request_line.split(' ').nth(1).unwrap().to_owned())
}

/// Returns the status and the body of the response to a request for `path`. The status of a
/// redirect is followed by its `Location` header.
fn response_for(folder: &Path, path: &str) -> (String, Vec<u8>) {
    let (directory, file_name) = path.rsplit_once('/').unwrap();
    if directory == "/latest" {
        return (format!("302 Found\r\nLocation: /files/{file_name}"), Vec::new());
    }
    match std::fs::read(folder.join(file_name)) {
        Ok(body) => ("200 OK".to_owned(), body),
        Err(_) => ("404 Not Found".to_owned(), Vec::new()),
    }
}
