//! PostgreSQL across a network: connections that are dropped in silence, and a private CA.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rig::{Run, Server, World, eventually, new_database};

/// Passes TCP connections to the tests' PostgreSQL, as a NAT would.
#[derive(Default)]
struct Nat {
    /// Counts the connections that have sent `LISTEN`.
    listeners: AtomicUsize,
    /// Those of them up to this number carry nothing any more, and stay open.
    dropped: AtomicUsize,
}

impl Nat {
    /// Returns the port.
    fn start(self: &Arc<Self>) -> u16 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let socket = std::env::var("CYBORGY_TEST_POSTGRES").unwrap() + "/.s.PGSQL.5432";
        let nat = self.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let database = UnixStream::connect(&socket).unwrap();
                client.set_nodelay(true).unwrap();
                let number = Arc::new(AtomicUsize::new(usize::MAX));
                nat.clone().copy(
                    client.try_clone().unwrap(),
                    database.try_clone().unwrap(),
                    number.clone(),
                );
                nat.clone().copy(database, client, number);
            }
        });
        port
    }

    fn copy(
        self: Arc<Self>,
        mut from: impl Read + Send + 'static,
        mut to: impl Write + Send + 'static,
        number: Arc<AtomicUsize>,
    ) {
        thread::spawn(move || {
            let mut buffer = [0; 1 << 14];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                let bytes = &buffer[..length];
                if bytes.windows(8).any(|window| window == b"LISTEN \"")
                    && !bytes.windows(2).any(|window| window == b"UN")
                {
                    number
                        .store(self.listeners.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
                }
                let is_dropped =
                    number.load(Ordering::SeqCst) <= self.dropped.load(Ordering::SeqCst);
                if !is_dropped && to.write_all(bytes).is_err() {
                    return;
                }
            }
        });
    }
}

#[test]
fn a_listen_connection_that_is_dropped_in_silence_is_replaced() {
    let nat = Arc::new(Nat::default());
    let database = new_database();
    let (url, _) = database.split_once('?').unwrap();
    let server =
        Server::on_postgres(&url.replace("localhost", &format!("127.0.0.1:{}", nat.start())));
    let world = server.client("mine --full");
    let _worker = world.worker("");
    let turn = || world.ok("cyborgy sessions start --agent mock --wait go");
    turn();
    assert_eq!(nat.listeners.load(Ordering::SeqCst), 1);
    nat.dropped.store(1, Ordering::SeqCst);
    assert!(eventually(|| nat.listeners.load(Ordering::SeqCst) == 2));
    turn();
}

/// A PostgreSQL of the test's own, with a certificate from the CA in its `ca.pem`.
struct TlsDatabase {
    folder: tempfile::TempDir,
    port: u16,
}

impl TlsDatabase {
    fn start() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let database = Self { folder: tempfile::tempdir().unwrap(), port };
        World::embedded()
            .command("/usr/bin/chown")
            .arg("postgres")
            .arg(database.folder.path())
            .run()
            .succeeded();
        database.run(&format!(
            "new_key='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc'
             $new_key -subj /CN=ca -keyout ca.key -out ca.pem
             initdb --pgdata data --auth trust --no-sync
             $new_key -subj /CN=db -CA ca.pem -CAkey ca.key -keyout data/server.key -out data/server.crt \
                 -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false
             pg_ctl start --pgdata data --log log --options \"-c ssl=on -h 127.0.0.1 -p {port} -k $PWD\""
        ));
        database
    }

    fn run(&self, script: &str) {
        let script = format!(
            "PATH=$(dirname $(ls /usr/lib/postgresql/*/bin/pg_ctl | tail -n 1)):$PATH\n{script}"
        );
        let world = World::embedded();
        let mut shell = world.command("/usr/sbin/runuser");
        shell.args(["--user", "postgres", "--", "/bin/sh", "-ec", &script]);
        shell
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .current_dir(self.folder.path())
            .run()
            .succeeded();
    }
}

impl Drop for TlsDatabase {
    fn drop(&mut self) {
        self.run("pg_ctl stop --pgdata data --mode immediate");
    }
}

#[test]
fn a_private_ca_is_trusted_by_ssl_cert_file_and_named_when_it_is_missing() {
    let database = TlsDatabase::start();
    let mut world = World::embedded();
    let url =
        format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=verify-full", database.port);
    world.set("CYBORGY_DATABASE_URL", url);
    world
        .run("cyborgy users list --direct")
        .failed(1, "name the database's CA file in SSL_CERT_FILE");
    world.set("SSL_CERT_FILE", database.folder.path().join("ca.pem"));
    assert_eq!(world.column("cyborgy users list --direct", "name"), ["owner"]);
}
