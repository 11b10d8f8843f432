//! Headless Chromium, driven over WebDriver.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::{World, eventually};

pub struct Chromium {
    /// Its downloads land in `home/Downloads`.
    pub world: World,
    driver: Child,
    port: u16,
    session: String,
}

impl Chromium {
    pub fn start() -> Self {
        World::assert_offline();
        let mut world = World::with_local_store();
        world.append_to_path("/usr/bin:/bin");
        let mut driver = world
            .command_line("chromedriver --port=0")
            .process_group(0)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .expect("scripts/test installs it");
        let mut said = BufReader::new(driver.stdout.take().unwrap()).lines().map_while(Result::ok);
        let port = said
            .find_map(|line| {
                line.split_once("successfully on port ")?.1.trim_end_matches('.').parse().ok()
            })
            .unwrap();
        std::thread::spawn(move || said.count());

        let options = json!({
            "args": [
                "--headless",
                "--no-sandbox",
                "--disable-gpu",
                "--disable-dev-shm-usage",
                "--hide-scrollbars",
            ],
            "prefs": {"download.default_directory": world.path("home/Downloads")},
        });
        let mut chromium = Self { world, driver, port, session: String::new() };
        let wanted = json!({
            "goog:chromeOptions": options,
            "goog:loggingPrefs": {"browser": "ALL"},
            "unhandledPromptBehavior": "accept",
        });
        let session = chromium.post("", json!({"capabilities": {"alwaysMatch": wanted}}));
        chromium.session = format!("/{}", session["sessionId"].as_str().unwrap());
        chromium.emulate(1280, "light");
        chromium
    }

    pub fn emulate(&self, width: u32, theme: &str) {
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": false}),
        );
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": theme}]}),
        );
    }

    pub fn open(&self, url: &str) {
        self.post("/url", json!({"url": url}));
    }

    /// The value of a JavaScript expression, which the page's policy does not apply to.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.try_eval(expression).unwrap()
    }

    pub fn text(&self, selector: &str) -> String {
        let text = self.try_eval(&format!(
            "[...document.querySelectorAll({})].map(e => e.innerText).join('\\n')",
            json!(selector)
        ));
        text.ok().and_then(|text| text.as_str().map(str::to_owned)).unwrap_or_default()
    }

    /// Waits until an element shows `text`.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, text: &str) {
        assert!(
            eventually(|| self.text(selector).contains(text)),
            "no {text:?} in {selector}:\n{}",
            self.text("body")
        );
    }

    /// Clicks the first link, button, label or summary that is shown with this text.
    #[track_caller]
    pub fn click(&self, text: &str) {
        let find = format!(
            "[...document.querySelectorAll('a, button, summary, label')].find(e => e.checkVisibility() && e.innerText.trim() == {})",
            json!(text)
        );
        self.act(&find, "click", json!({}));
    }

    /// Replaces what the first such field that is shown holds. In a list, it chooses the option with that text.
    #[track_caller]
    pub fn fill(&self, name: &str, keys: &str) {
        let field = format!(
            "[...document.getElementsByName({})].find(e => e.checkVisibility())",
            json!(name)
        );
        if self.act(&field, "", Value::Null) == "SELECT" {
            self.act(
                &format!("[...{field}.options].find(e => e.text.startsWith({}))", json!(keys)),
                "click",
                json!({}),
            );
        } else {
            self.act(&field, "clear", json!({}));
            self.act(&field, "value", json!({"text": keys}));
        }
    }

    /// Types into whatever has the focus.
    pub fn type_keys(&self, keys: &str) {
        self.act("document.activeElement", "value", json!({"text": keys}));
    }

    /// A PNG, in base64.
    pub fn screenshot(&self) -> String {
        self.devtools("Page.captureScreenshot", json!({}))["data"].as_str().unwrap().to_owned()
    }

    /// What the console has said since the last call, but for requests that failed.
    pub fn take_console_errors(&self) -> Value {
        let mut log = self.post("/se/log", json!({"type": "browser"})).as_array().unwrap().clone();
        log.retain(|entry| entry["source"] != "network" && entry["level"] == "SEVERE");
        log.into()
    }

    /// Waits for the element that `find` gives, does `verb` to it unless that is empty, and answers its tag.
    #[track_caller]
    fn act(&self, find: &str, verb: &str, body: Value) -> Value {
        let attempt = || {
            let found = self.try_eval(&format!(
                "(e => (e.scrollIntoView({{block: 'center'}}), [e, e.tagName]))({find})"
            ))?;
            let id = found[0]
                .as_object()
                .and_then(|element| element.values().next()?.as_str())
                .ok_or("no element")?;
            if !verb.is_empty() {
                self.try_post(&format!("/element/{id}/{verb}"), body.clone())?;
            }
            Ok::<_, String>(found[1].clone())
        };
        let last = std::cell::RefCell::new(Err(String::new()));
        eventually(|| {
            *last.borrow_mut() = attempt();
            last.borrow().is_ok()
        });
        last.into_inner().unwrap_or_else(|error| panic!("{find}: {error}\n{}", self.text("body")))
    }

    fn try_eval(&self, expression: &str) -> Result<Value, String> {
        self.try_post(
            "/execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
    }

    fn devtools(&self, command: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": params}))
    }

    fn post(&self, path: &str, body: Value) -> Value {
        self.try_post(path, body).unwrap()
    }

    fn try_post(&self, path: &str, body: Value) -> Result<Value, String> {
        let (mut stream, body) =
            (TcpStream::connect(("127.0.0.1", self.port)).unwrap(), body.to_string());
        let head = format!(
            "POST /session{}{path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {}\r\n\r\n",
            self.session,
            body.len()
        );
        stream.write_all((head + &body).as_bytes()).unwrap();
        let mut answer = BufReader::new(stream);
        answer.by_ref().lines().map_while(Result::ok).find(String::is_empty);
        let value = serde_json::Deserializer::from_reader(answer)
            .into_iter::<Value>()
            .next()
            .unwrap()
            .unwrap()["value"]
            .take();
        if value["error"].is_string() { Err(value["message"].to_string()) } else { Ok(value) }
    }
}

impl Drop for Chromium {
    /// The browser is in the process group that we gave its driver.
    fn drop(&mut self) {
        let _ = self
            .world
            .command("/bin/sh")
            .args(["-c", &format!("kill -KILL -{}", self.driver.id())])
            .status();
        let _ = self.driver.wait();
    }
}
