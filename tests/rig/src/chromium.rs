//! Drives a headless Chromium over the WebDriver protocol.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::{World, eventually};

const DEFAULT_VIEWPORT_WIDTH_PIXELS: u32 = 1280;
const VIEWPORT_HEIGHT_PIXELS: u32 = 844;

/// A headless browser and the `chromedriver` that controls it. Dropping it kills both.
pub struct Chromium {
    /// The world that the browser runs in. Downloads are saved to its `home/Downloads`.
    pub world: World,
    driver: Child,
    driver_port: u16,
    /// A slash and the id of the WebDriver session. It is empty until the session is created.
    session_path: String,
}

impl Chromium {
    /// Starts a browser in a new world, with a desktop-sized viewport and the light theme.
    pub fn start() -> Self {
        World::assert_offline();
        let mut world = World::with_local_store();
        world.append_to_path("/usr/bin:/bin");
        let (driver, driver_port) = spawn_driver(&world);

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
        let mut chromium = Self { world, driver, driver_port, session_path: String::new() };
        let capabilities = json!({
            "goog:chromeOptions": options,
            "goog:loggingPrefs": {"browser": "ALL"},
            "unhandledPromptBehavior": "accept",
        });
        let session = chromium.post("", json!({"capabilities": {"alwaysMatch": capabilities}}));
        chromium.session_path = format!("/{}", session["sessionId"].as_str().unwrap());
        chromium.emulate(DEFAULT_VIEWPORT_WIDTH_PIXELS, "light");
        chromium
    }

    /// Sets the viewport's width in pixels, and the preferred color scheme (`light` or `dark`).
    pub fn emulate(&self, width: u32, theme: &str) {
        let metrics = json!({
            "width": width,
            "height": VIEWPORT_HEIGHT_PIXELS,
            "deviceScaleFactor": 1,
            "mobile": false,
        });
        self.run_devtools_command("Emulation.setDeviceMetricsOverride", metrics);

        let media = json!({"features": [{"name": "prefers-color-scheme", "value": theme}]});
        self.run_devtools_command("Emulation.setEmulatedMedia", media);
    }

    /// Navigates to `url`.
    pub fn open(&self, url: &str) {
        self.post("/url", json!({"url": url}));
    }

    /// Returns the value of a JavaScript expression. The page's Content Security Policy does not
    /// apply to the expression.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.try_eval(expression).unwrap()
    }

    /// Returns the text of all elements that match a CSS selector, joined by newlines. Returns an
    /// empty string if the page cannot be read.
    pub fn text(&self, selector: &str) -> String {
        let expression = format!(
            "[...document.querySelectorAll({})].map(e => e.innerText).join('\\n')",
            json!(selector)
        );
        match self.try_eval(&expression) {
            Ok(Value::String(text)) => text,
            _ => String::new(),
        }
    }

    /// Waits until an element that matches `selector` shows `text`.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, text: &str) {
        let has_appeared = eventually(|| self.text(selector).contains(text));
        assert!(has_appeared, "no {text:?} in {selector}:\n{}", self.text("body"));
    }

    /// Clicks the first visible link, button, label or summary that has exactly this text.
    #[track_caller]
    pub fn click(&self, text: &str) {
        let element = format!(
            "[...document.querySelectorAll('a, button, summary, label')]\
             .find(e => e.checkVisibility() && e.innerText.trim() == {})",
            json!(text)
        );
        self.act_on_element(&element, "click", json!({}));
    }

    /// Replaces the contents of the first visible form field with this name by typing `keys`. If
    /// the field is a `<select>`, this chooses the option whose text starts with `keys`.
    #[track_caller]
    pub fn fill(&self, name: &str, keys: &str) {
        let field = format!(
            "[...document.getElementsByName({})].find(e => e.checkVisibility())",
            json!(name)
        );
        let tag_name = self.act_on_element(&field, "", Value::Null);
        if tag_name == "SELECT" {
            let option =
                format!("[...{field}.options].find(e => e.text.startsWith({}))", json!(keys));
            self.act_on_element(&option, "click", json!({}));
        } else {
            self.act_on_element(&field, "clear", json!({}));
            self.act_on_element(&field, "value", json!({"text": keys}));
        }
    }

    /// Types `keys` into the element that has the focus.
    pub fn type_keys(&self, keys: &str) {
        self.act_on_element("document.activeElement", "value", json!({"text": keys}));
    }

    /// Returns a screenshot as a base64-encoded PNG.
    pub fn screenshot(&self) -> String {
        let screenshot = self.run_devtools_command("Page.captureScreenshot", json!({}));
        screenshot["data"].as_str().unwrap().to_owned()
    }

    /// Returns the errors that the console has logged since the last call, leaving out those about
    /// failed network requests.
    pub fn take_console_errors(&self) -> Value {
        let log = self.post("/se/log", json!({"type": "browser"}));
        let mut entries = log.as_array().unwrap().clone();
        entries.retain(|entry| entry["source"] != "network" && entry["level"] == "SEVERE");
        entries.into()
    }

    /// Retries [`Self::try_act_on_element`] until it succeeds, and returns the element's tag name.
    #[track_caller]
    fn act_on_element(&self, expression: &str, command: &str, body: Value) -> Value {
        let last_attempt = RefCell::new(Err(String::new()));
        eventually(|| {
            *last_attempt.borrow_mut() = self.try_act_on_element(expression, command, &body);
            last_attempt.borrow().is_ok()
        });
        last_attempt
            .into_inner()
            .unwrap_or_else(|error| panic!("{expression}: {error}\n{}", self.text("body")))
    }

    /// Scrolls to the element that a JavaScript expression evaluates to, and sends it a WebDriver
    /// command unless `command` is empty. Returns the element's tag name.
    fn try_act_on_element(
        &self,
        expression: &str,
        command: &str,
        body: &Value,
    ) -> Result<Value, String> {
        let element_and_tag = self.try_eval(&format!(
            "(e => (e.scrollIntoView({{block: 'center'}}), [e, e.tagName]))({expression})"
        ))?;
        // WebDriver represents an element as an object whose only value is the element's id.
        let element_id = element_and_tag[0]
            .as_object()
            .and_then(|element| element.values().next()?.as_str())
            .ok_or("no element")?;
        if !command.is_empty() {
            self.try_post(&format!("/element/{element_id}/{command}"), body.clone())?;
        }
        Ok(element_and_tag[1].clone())
    }

    fn try_eval(&self, expression: &str) -> Result<Value, String> {
        let script = format!("return {expression}");
        self.try_post("/execute/sync", json!({"script": script, "args": []}))
    }

    fn run_devtools_command(&self, command: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": params}))
    }

    fn post(&self, path: &str, body: Value) -> Value {
        self.try_post(path, body).unwrap()
    }

    /// Sends a WebDriver command to `path` within the session. Returns the command's value, or the
    /// driver's error message.
    fn try_post(&self, path: &str, body: Value) -> Result<Value, String> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.driver_port)).unwrap();
        let body = body.to_string();
        let request = format!(
            "POST /session{}{path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {}\r\n\r\n{body}",
            self.session_path,
            body.len()
        );
        stream.write_all(request.as_bytes()).unwrap();

        let value = read_json_response(stream)["value"].take();
        if value["error"].is_string() {
            return Err(value["message"].to_string());
        }
        Ok(value)
    }
}

impl Drop for Chromium {
    fn drop(&mut self) {
        // The browser is in its driver's process group, so killing the group ends both.
        let kill_group = format!("kill -KILL -{}", self.driver.id());
        let _ = self.world.command("/bin/sh").args(["-c", &kill_group]).status();
        let _ = self.driver.wait();
    }
}

/// Spawns `chromedriver` in a new process group, and returns it with the port that it listens on.
fn spawn_driver(world: &World) -> (Child, u16) {
    let mut driver = world
        .command_line("chromedriver --port=0")
        .process_group(0)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .expect("scripts/test installs it");
    let stdout = BufReader::new(driver.stdout.take().unwrap());
    let mut lines = stdout.lines().map_while(Result::ok);
    let port = lines.find_map(|line| parse_driver_port(&line)).unwrap();

    // Drain the rest of the output, so that the driver never blocks on a full pipe.
    std::thread::spawn(move || lines.count());
    (driver, port)
}

/// Returns the port, if `line` is the one in which `chromedriver` announces that it has started.
fn parse_driver_port(line: &str) -> Option<u16> {
    let (_, port) = line.split_once("successfully on port ")?;
    port.trim_end_matches('.').parse().ok()
}

/// Skips the headers of an HTTP response, and parses its body as JSON.
fn read_json_response(stream: TcpStream) -> Value {
    let mut reader = BufReader::new(stream);
    for line in (&mut reader).lines().map_while(Result::ok) {
        if line.is_empty() {
            break;
        }
    }
    // The connection is kept alive, so read one value instead of reading to the end.
    let mut values = serde_json::Deserializer::from_reader(reader).into_iter::<Value>();
    values.next().unwrap().unwrap()
}
