//! `models list`, `usage` and `doctor`, on the real agents.

use serde_json::{Value, json};

use crate::real_world;

fn ids(catalog: &Value) -> Vec<&str> {
    catalog["models"]
        .as_array()
        .unwrap()
        .iter()
        .map(|model| model["id"].as_str().unwrap())
        .collect()
}

#[test]
fn each_agent_gives_its_own_catalog() {
    let (world, model) = real_world();
    let listed = world.json("cyborgy models list --timeout 170");
    for (agent, source, expected) in [
        ("claude", "initialize over stream-json", "opus"),
        ("codex", "codex debug models", "gpt-6-sol"),
        ("gemini", "gemini --list-models", "auto"),
        ("opencode", "opencode models", "lab/scripted"),
        ("copilot", "the /model selector", "scripted"),
        ("grok", "grok models", "scripted"),
        ("pi", "get_available_models over RPC", "lab/scripted"),
    ] {
        let catalog = listed["catalogs"]
            .as_array()
            .unwrap()
            .iter()
            .find(|catalog| catalog["tool"] == agent)
            .unwrap();
        assert!(
            catalog["status"] == "ok"
                && catalog["source"] == source
                && ids(catalog).contains(&expected),
            "{catalog}"
        );
        assert!(
            agent != "copilot" || ids(catalog) == ["scripted"],
            "unavailable models were listed: {catalog}"
        );
    }
    assert_eq!(world.processes(), [""; 0]);
    assert_eq!(model.requests(), [""; 0]);
    assert!(rig::snapshot_tree(&world.path("home/.copilot")).iter().all(|(path, content)| {
        let is_setting =
            ["settings.json", "config.json"].iter().any(|name| path.as_os_str() == *name);
        !is_setting
            || !["\"model\"", "trusted"]
                .iter()
                .any(|key| String::from_utf8_lossy(content).contains(key))
    }));

    let fallback =
        &world.json("cyborgy models list --tool copilot --no-interactive-probe")["catalogs"][0];
    assert!(fallback["status"] == "fallback" && ids(fallback).contains(&"gpt-6-sol"), "{fallback}");
    world.use_old_pi();
    assert!(
        ids(&world.json("cyborgy models list --tool pi")["catalogs"][0]).contains(&"lab/scripted")
    );
}

#[test]
fn with_api_keys_every_quota_is_unknown() {
    let (world, model) = real_world();
    for usage in world.json("cyborgy usage --timeout 170").as_array().unwrap() {
        assert!(usage["status"] != "known" && usage["windows"] == json!([]), "{usage}");
        assert!(!usage["reason"].as_str().unwrap().contains("in time"), "{usage}");
    }
    assert_eq!(world.processes(), [""; 0]);
    assert_eq!(model.requests(), [""; 0]);
}

/// Each agent gets a dummy login, and fetches its quota from the scripted server.
#[test]
fn signed_in_agents_report_their_quota() {
    let (mut world, model) = real_world();
    let url = model.url();
    let windows = |world: &rig::World, agent: &str| {
        let usage = world.json(&format!("cyborgy usage --tool {agent} --timeout 170"))[0].take();
        assert_eq!(usage["status"], "known", "{usage}");
        let row =
            |window: &Value| json!([window["name"], window["used_percent"], window["resets_at"]]);
        usage["windows"].as_array().unwrap().iter().map(row).collect::<Value>()
    };

    // The middle part is {"exp":4102444800}.
    let token = "e30.eyJleHAiOjQxMDI0NDQ4MDB9.x";
    let tokens = json!({
        "id_token": token,
        "access_token": token,
        "refresh_token": "dummy",
        "account_id": "dummy",
    });
    world.write(
        "home/.codex/auth.json",
        json!({"tokens": tokens, "last_refresh": "2099-01-01T00:00:00Z"}).to_string(),
    );
    world.write(
        "home/.codex/config.toml",
        format!("chatgpt_base_url = '{url}/backend-api'\nanalytics.enabled = false"),
    );
    let window = |used, seconds| {
        json!({
            "used_percent": used,
            "limit_window_seconds": seconds,
            "reset_after_seconds": 1,
            "reset_at": 1_893_456_000,
        })
    };
    let limit = json!({
        "allowed": true,
        "limit_reached": false,
        "primary_window": window(42, 18_000),
        "secondary_window": window(7, 604_800),
    });
    model.serve("/wham/usage", json!({"plan_type": "plus", "rate_limit": limit}));
    let reset = "2030-01-01T00:00:00Z";
    assert_eq!(windows(&world, "codex"), json!([["5h", 42.0, reset], ["7d", 7.0, reset]]));

    let login = json!({
        "key": "dummy",
        "auth_mode": "oidc",
        "create_time": "2026-01-01T00:00:00Z",
        "user_id": "dummy",
        "expires_at": "2099-01-01T00:00:00Z",
        "oidc_issuer": "https://auth.x.ai",
    });
    world.write(
        "home/.grok/auth.json",
        json!({"https://auth.x.ai::b1a00492-073a-47ea-816f-4c329264a828": login}).to_string(),
    );
    world.set("GROK_CLI_CHAT_PROXY_BASE_URL", format!("{url}/v1"));
    let period = json!({"type": "USAGE_PERIOD_TYPE_WEEKLY", "end": reset});
    model.serve(
        "/billing",
        json!({"config": {"creditUsagePercent": 12.5, "currentPeriod": period}}),
    );
    assert_eq!(windows(&world, "grok"), json!([["weekly", 12.5, reset]]));

    let settings = world
        .read("home/.gemini/settings.json")
        .replace("gemini-api-key", "oauth-personal")
        .replacen('{', r#"{"ui": {"hideBanner": true},"#, 1);
    world.write("home/.gemini/settings.json", &settings);
    world.unset("GEMINI_API_KEY");
    world.unset("GOOGLE_GEMINI_BASE_URL");
    world.set("CODE_ASSIST_ENDPOINT", &url);
    world.set("GOOGLE_GENAI_USE_GCA", "true");
    world.set("GOOGLE_CLOUD_ACCESS_TOKEN", "dummy");
    model.serve(
        ":loadCodeAssist",
        json!({"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "dummy"}),
    );
    let bucket = json!({
        "modelId": "gemini-2.5-pro",
        "remainingFraction": 0.25,
        "resetTime": reset,
        "tokenType": "REQUESTS",
    });
    model.serve(":retrieveUserQuota", json!({"buckets": [bucket]}));
    assert_eq!(windows(&world, "gemini"), json!([["Pro", 75.0, null]]));
    assert_eq!(world.read("home/.gemini/settings.json"), settings);
    assert_eq!(model.requests(), [""; 0]);
}

#[test]
fn the_doctor_finds_each_agent() {
    let (world, _model) = real_world();
    let report = world.ok("cyborgy doctor --timeout 170");
    for version in ["2.1.358", "0.177.4", "0.72.0", "1.19.5", "1.0.102", "1.0.41", "1.11.0"] {
        assert!(report.contains(version), "{report}");
    }
}
