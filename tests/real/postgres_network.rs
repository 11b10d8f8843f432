//! Tests PostgreSQL across a network: connections that are silently dropped, and a private CA.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rig::{RunExt, Server, World, eventually, new_database};

/// The listener number of a connection that has not sent `LISTEN`. It is higher than any
/// [`NatProxy::dropped_up_to`] that a test sets, so such a connection is never dropped.
const NOT_A_LISTENER: usize = usize::MAX;

/// A TCP proxy to the tests' PostgreSQL that can silently drop connections, as a NAT does.
#[derive(Default)]
struct NatProxy {
    /// The number of connections that have sent `LISTEN`. They are numbered from 1, in that order.
    listener_count: AtomicUsize,
    /// The highest listener number that is dropped. A dropped connection stays open, but its
    /// traffic is discarded.
    dropped_up_to: AtomicUsize,
}

impl NatProxy {
    /// Starts accepting connections on a free loopback port, and returns that port.
    fn start(self: &Arc<Self>) -> u16 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let socket_path = std::env::var("CYBORGY_TEST_POSTGRES").unwrap() + "/.s.PGSQL.5432";
        let nat = self.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let database = UnixStream::connect(&socket_path).unwrap();
                client.set_nodelay(true).unwrap();
                let listener_number = Arc::new(AtomicUsize::new(NOT_A_LISTENER));
                nat.clone().spawn_forwarder(
                    client.try_clone().unwrap(),
                    database.try_clone().unwrap(),
                    listener_number.clone(),
                );
                nat.clone().spawn_forwarder(database, client, listener_number);
            }
        });
        port
    }

    /// Spawns a thread that forwards one direction of a connection. Both directions share
    /// `listener_number`, so they are dropped together.
    fn spawn_forwarder(
        self: Arc<Self>,
        mut source: impl Read + Send + 'static,
        mut destination: impl Write + Send + 'static,
        listener_number: Arc<AtomicUsize>,
    ) {
        thread::spawn(move || {
            let mut buffer = [0; 16 * 1024];
            while let Ok(length @ 1..) = source.read(&mut buffer) {
                let bytes = &buffer[..length];
                if has_listen_statement(bytes) {
                    let number = self.listener_count.fetch_add(1, Ordering::SeqCst) + 1;
                    listener_number.store(number, Ordering::SeqCst);
                }
                let is_dropped = listener_number.load(Ordering::SeqCst)
                    <= self.dropped_up_to.load(Ordering::SeqCst);
                if is_dropped {
                    continue;
                }
                if destination.write_all(bytes).is_err() {
                    return;
                }
            }
        });
    }
}

/// Returns whether `bytes` contain a `LISTEN` statement, as opposed to an `UNLISTEN`.
fn has_listen_statement(bytes: &[u8]) -> bool {
    let contains = |needle: &[u8]| bytes.windows(needle.len()).any(|window| window == needle);
    contains(b"LISTEN \"") && !contains(b"UN")
}

#[test]
fn a_silently_dropped_listen_connection_is_replaced() {
    let nat = Arc::new(NatProxy::default());
    let database_url = new_database();
    // The query names the Unix socket's directory, which would bypass the proxy.
    let (url_without_query, _) = database_url.split_once('?').unwrap();
    let nat_address = format!("127.0.0.1:{}", nat.start());
    let server = Server::start_on_postgres(&url_without_query.replace("localhost", &nat_address));
    let world = server.new_client("mine --full");
    let _worker = world.start_worker("");
    let run_turn = || world.run_ok("cyborgy sessions start --agent mock --wait go");

    run_turn();
    assert_eq!(nat.listener_count.load(Ordering::SeqCst), 1);

    nat.dropped_up_to.store(1, Ordering::SeqCst);
    assert!(eventually(|| nat.listener_count.load(Ordering::SeqCst) == 2));
    run_turn();
}

/// A PostgreSQL server that belongs to one test, with a TLS certificate from a private CA.
struct TlsDatabase {
    /// The directory that holds the database's files and the CA's certificate, `ca.pem`.
    dir: tempfile::TempDir,
    port: u16,
}

impl TlsDatabase {
    fn start() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let database = Self { dir: tempfile::tempdir().unwrap(), port };
        World::with_local_store()
            .command("/usr/bin/chown")
            .arg("postgres")
            .arg(database.dir.path())
            .run()
            .assert_success();
        database.run_as_postgres(&format!(
            "new_key='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc'
             $new_key -subj /CN=ca -keyout ca.key -out ca.pem
             initdb --pgdata data --auth trust --no-sync
             $new_key -subj /CN=db -CA ca.pem -CAkey ca.key \
                 -keyout data/server.key -out data/server.crt \
                 -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false
             pg_ctl start --pgdata data --log log \
                 --options \"-c ssl=on -h 127.0.0.1 -p {port} -k $PWD\""
        ));
        database
    }

    /// Runs a shell script as the `postgres` user, in the database's directory and with
    /// PostgreSQL's tools on `PATH`.
    fn run_as_postgres(&self, script: &str) {
        let script = format!(
            "PATH=$(dirname $(ls /usr/lib/postgresql/*/bin/pg_ctl | tail -n 1)):$PATH\n{script}"
        );
        let world = World::with_local_store();
        let mut runuser = world.command("/usr/sbin/runuser");
        runuser.args(["--user", "postgres", "--", "/bin/sh", "-ec", &script]);
        runuser.env_clear().env("PATH", "/usr/bin:/bin").current_dir(self.dir.path());
        runuser.run().assert_success();
    }
}

impl Drop for TlsDatabase {
    fn drop(&mut self) {
        self.run_as_postgres("pg_ctl stop --pgdata data --mode immediate");
    }
}

#[test]
fn a_private_ca_is_trusted_through_ssl_cert_file_and_the_error_says_so() {
    let database = TlsDatabase::start();
    let mut world = World::with_local_store();
    let url =
        format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=verify-full", database.port);
    world.set_env("CYBORGY_DATABASE_URL", url);
    world
        .run("cyborgy users list --direct")
        .assert_failure(1, "name the database's CA file in SSL_CERT_FILE");

    world.set_env("SSL_CERT_FILE", database.dir.path().join("ca.pem"));
    assert_eq!(world.json_column("cyborgy users list --direct", "name"), ["owner"]);
}
