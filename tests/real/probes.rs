//! Tests `models list`, `usage` and `doctor` against the real agents.

use rig::{MockModel, World};
use serde_json::{Value, json};

use crate::real_world;

/// The time at which every stubbed quota resets.
const RESET_TIME: &str = "2030-01-01T00:00:00Z";
/// The same time as [`RESET_TIME`], in seconds since the Unix epoch.
const RESET_UNIX_SECONDS: i64 = 1_893_456_000;

fn model_ids(catalog: &Value) -> Vec<&str> {
    let models = catalog["models"].as_array().unwrap();
    models.iter().map(|model| model["id"].as_str().unwrap()).collect()
}

/// Asserts that probing Copilot saved neither a chosen model nor a trusted folder in its settings.
fn assert_probe_left_no_copilot_settings(world: &World) {
    for (path, bytes) in rig::snapshot_tree(&world.path("home/.copilot")) {
        if path.as_os_str() == "settings.json" || path.as_os_str() == "config.json" {
            let settings = String::from_utf8_lossy(&bytes);
            assert!(!settings.contains("\"model\""));
            assert!(!settings.contains("trusted"));
        }
    }
}

#[test]
fn each_agent_lists_its_own_models() {
    let (world, model) = real_world();
    let listing = world.run_json("cyborgy models list --timeout 170");
    let catalogs = listing["catalogs"].as_array().unwrap();
    for (agent, source, expected_model) in [
        ("claude", "initialize over stream-json", "opus"),
        ("codex", "codex debug models", "gpt-6-sol"),
        ("gemini", "gemini --list-models", "auto"),
        ("opencode", "opencode models", "lab/scripted"),
        ("copilot", "the /model selector", "scripted"),
        ("grok", "grok models", "scripted"),
        ("pi", "get_available_models over RPC", "lab/scripted"),
    ] {
        let catalog = catalogs.iter().find(|catalog| catalog["tool"] == agent).unwrap();
        let ids = model_ids(catalog);
        assert_eq!(catalog["status"], "ok", "{catalog}");
        assert_eq!(catalog["source"], source, "{catalog}");
        assert!(ids.contains(&expected_model), "{catalog}");
        if agent == "copilot" {
            assert_eq!(ids, ["scripted"], "unavailable models were listed: {catalog}");
        }
    }
    assert_eq!(world.processes(), [""; 0]);
    assert_eq!(model.requests(), [""; 0]);
    assert_probe_left_no_copilot_settings(&world);

    let listing = world.run_json("cyborgy models list --tool copilot --no-interactive-probe");
    let fallback = &listing["catalogs"][0];
    assert_eq!(fallback["status"], "fallback", "{fallback}");
    assert!(model_ids(fallback).contains(&"gpt-6-sol"), "{fallback}");

    world.use_pi_0_73();
    let listing = world.run_json("cyborgy models list --tool pi");
    assert!(model_ids(&listing["catalogs"][0]).contains(&"lab/scripted"));
}

#[test]
fn with_api_keys_every_quota_is_unknown() {
    let (world, model) = real_world();
    let report = world.run_json("cyborgy usage --timeout 170");
    for usage in report.as_array().unwrap() {
        assert_ne!(usage["status"], "known", "{usage}");
        assert_eq!(usage["windows"], json!([]), "{usage}");
        let timed_out = usage["reason"].as_str().unwrap().contains("in time");
        assert!(!timed_out, "{usage}");
    }
    assert_eq!(world.processes(), [""; 0]);
    assert_eq!(model.requests(), [""; 0]);
}

/// Asserts that `agent` knows its quota, and returns `[name, used_percent, resets_at]` for each of
/// the quota's windows.
fn quota_windows(world: &World, agent: &str) -> Value {
    let report = world.run_json(&format!("cyborgy usage --tool {agent} --timeout 170"));
    let usage = &report[0];
    assert_eq!(usage["status"], "known", "{usage}");
    let windows = usage["windows"].as_array().unwrap();
    windows
        .iter()
        .map(|window| json!([window["name"], window["used_percent"], window["resets_at"]]))
        .collect()
}

/// Gives Codex a dummy login, and stubs its quota: 42% used of five hours and 7% of seven days.
fn stub_codex_account(world: &World, model: &MockModel) {
    // The payload of this JWT is {"exp":4102444800}, so it expires in the year 2100.
    let jwt = "e30.eyJleHAiOjQxMDI0NDQ4MDB9.x";
    let tokens = json!({
        "id_token": jwt,
        "access_token": jwt,
        "refresh_token": "dummy",
        "account_id": "dummy",
    });
    let auth = json!({"tokens": tokens, "last_refresh": "2099-01-01T00:00:00Z"});
    world.write("home/.codex/auth.json", auth.to_string());
    let url = model.url();
    world.write(
        "home/.codex/config.toml",
        format!("chatgpt_base_url = '{url}/backend-api'\nanalytics.enabled = false"),
    );

    let window = |used_percent: u32, hours: u32| {
        json!({
            "used_percent": used_percent,
            "limit_window_seconds": hours * 3600,
            "reset_after_seconds": 1,
            "reset_at": RESET_UNIX_SECONDS,
        })
    };
    let rate_limit = json!({
        "allowed": true,
        "limit_reached": false,
        "primary_window": window(42, 5),
        "secondary_window": window(7, 7 * 24),
    });
    model.stub_endpoint("/wham/usage", json!({"plan_type": "plus", "rate_limit": rate_limit}));
}

/// Gives Grok a dummy login, and stubs its quota: 12.5% used of a week.
fn stub_grok_account(world: &mut World, model: &MockModel) {
    let login = json!({
        "key": "dummy",
        "auth_mode": "oidc",
        "create_time": "2026-01-01T00:00:00Z",
        "user_id": "dummy",
        "expires_at": "2099-01-01T00:00:00Z",
        "oidc_issuer": "https://auth.x.ai",
    });
    let auth = json!({"https://auth.x.ai::b1a00492-073a-47ea-816f-4c329264a828": login});
    world.write("home/.grok/auth.json", auth.to_string());
    world.set_env("GROK_CLI_CHAT_PROXY_BASE_URL", format!("{}/v1", model.url()));

    let period = json!({"type": "USAGE_PERIOD_TYPE_WEEKLY", "end": RESET_TIME});
    let billing = json!({"config": {"creditUsagePercent": 12.5, "currentPeriod": period}});
    model.stub_endpoint("/billing", billing);
}

/// Switches Gemini from an API key to a dummy login, and stubs its quota: 75% used for the Pro
/// model. Returns the text of the `settings.json` that it wrote.
fn stub_gemini_account(world: &mut World, model: &MockModel) -> String {
    let settings = world
        .read("home/.gemini/settings.json")
        .replace("gemini-api-key", "oauth-personal")
        .replacen('{', r#"{"ui": {"hideBanner": true},"#, 1);
    world.write("home/.gemini/settings.json", &settings);
    world.unset_env("GEMINI_API_KEY");
    world.unset_env("GOOGLE_GEMINI_BASE_URL");
    world.set_env("CODE_ASSIST_ENDPOINT", model.url());
    world.set_env("GOOGLE_GENAI_USE_GCA", "true");
    world.set_env("GOOGLE_CLOUD_ACCESS_TOKEN", "dummy");

    model.stub_endpoint(
        ":loadCodeAssist",
        json!({"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "dummy"}),
    );
    let bucket = json!({
        "modelId": "gemini-2.5-pro",
        "remainingFraction": 0.25,
        "resetTime": RESET_TIME,
        "tokenType": "REQUESTS",
    });
    model.stub_endpoint(":retrieveUserQuota", json!({"buckets": [bucket]}));
    settings
}

/// Each agent gets a dummy login, and fetches its quota from the mock model's server.
#[test]
fn signed_in_agents_report_their_quota() {
    let (mut world, model) = real_world();

    stub_codex_account(&world, &model);
    assert_eq!(
        quota_windows(&world, "codex"),
        json!([["5h", 42.0, RESET_TIME], ["7d", 7.0, RESET_TIME]])
    );

    stub_grok_account(&mut world, &model);
    assert_eq!(quota_windows(&world, "grok"), json!([["weekly", 12.5, RESET_TIME]]));

    let gemini_settings = stub_gemini_account(&mut world, &model);
    assert_eq!(quota_windows(&world, "gemini"), json!([["Pro", 75.0, null]]));
    assert_eq!(world.read("home/.gemini/settings.json"), gemini_settings);

    assert_eq!(model.requests(), [""; 0]);
}

#[test]
fn doctor_reports_the_version_of_each_agent() {
    let (world, _model) = real_world();
    let report = world.run_ok("cyborgy doctor --timeout 170");
    for version in ["2.1.358", "0.177.4", "0.72.0", "1.19.5", "1.0.102", "1.0.41", "1.11.0"] {
        assert!(report.contains(version), "{report}");
    }
}
