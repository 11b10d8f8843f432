//! Parses Git addresses, and derives a workspace's id from them.

use percent_encoding::percent_decode_str;
use url::Url;

/// The prefix of the workspace id of a project that has no Git origin.
pub const LOCAL_ID_PREFIX: &str = "local:";

/// Returns the folder in an id of the form `local:DEVICE:FOLDER`, or `None` for any other id.
pub fn local_folder(id: &str) -> Option<&str> {
    let (_device, folder) = id.strip_prefix(LOCAL_ID_PREFIX)?.split_once(':')?;
    Some(folder)
}

/// Returns the id of a workspace that a user has named, either by its id or by its Git address.
pub fn normalize_id(name: &str) -> String {
    id_from_git_address(name).unwrap_or_else(|| strip_userinfo(name))
}

/// Returns the workspace id if `name` is a remote Git address, with or without a scheme.
fn id_from_git_address(name: &str) -> Option<String> {
    if name.starts_with(LOCAL_ID_PREFIX) {
        return None;
    }
    if name.contains("://") || name.contains('@') {
        return remote_id(name);
    }
    let (first_segment, _) = name.split_once('/')?;
    let starts_with_host = first_segment.trim_matches('.').contains('.');
    // Parsing the name as a URL would give these characters a special meaning.
    let has_url_syntax = name.contains(['%', '#', '?', ':']);
    if !starts_with_host || has_url_syntax {
        return None;
    }
    remote_id(&format!("https://{name}"))
}

/// Removes the `user:password@` part from a URL without parsing it. This works even for a URL that
/// cannot be parsed, such as one whose password contains a slash.
pub fn strip_userinfo(address: &str) -> String {
    if let Some((scheme, _)) = address.split_once("://")
        && let Some((_, host_and_path)) = address.rsplit_once('@')
    {
        return format!("{scheme}://{host_and_path}");
    }
    address.to_owned()
}

/// Parses a remote Git address, which is a URL or `user@host:path`. Returns `None` for a local
/// path.
pub fn parse_remote_url(address: &str) -> Option<Url> {
    let url = if address.contains("://") {
        Url::parse(address).ok()?
    } else {
        let (host, path) = address.split_once(':')?;
        // Git treats an address with a slash before its first colon as a local path.
        if host.contains('/') {
            return None;
        }
        Url::parse(&format!("ssh://{host}/{}", path.trim_start_matches('/'))).ok()?
    };
    let is_remote = url.scheme() != "file" && url.has_host();
    is_remote.then_some(url)
}

/// Returns the host and path of a Git remote, without credentials. The result is the same for every
/// way of writing the remote's address.
pub fn remote_id(address: &str) -> Option<String> {
    let url = parse_remote_url(address)?;
    let host = url.host_str()?.to_lowercase();
    let path = percent_decode_str(url.path()).decode_utf8_lossy().to_lowercase();
    let path = path.trim_matches('/');
    let path = path.strip_suffix(".git").unwrap_or(path).trim_end_matches('/');
    // These services give one repository different addresses over ssh and https.
    let id = match host.as_str() {
        "ssh.github.com" | "www.github.com" => format!("github.com/{path}"),
        "altssh.gitlab.com" => format!("gitlab.com/{path}"),
        "altssh.bitbucket.org" => format!("bitbucket.org/{path}"),
        "ssh.dev.azure.com" => format!("dev.azure.com/{}", path.trim_start_matches("v3/")),
        "dev.azure.com" => format!("{host}/{}", path.replace("/_git/", "/")),
        _ => format!("{host}/{path}"),
    };
    Some(id)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_address_of_a_remote_gives_the_same_id() {
        for address in [
            "https://github.com/acme/app",
            "https://GitHub.com/Acme/App.git/",
            "https://user:p%40ss@github.com:443/acme/app.git?token=x",
            "git@github.com:acme/app.git",
            "github.com:/acme/app",
            "ssh://git@ssh.github.com:443/acme/app.git",
            "git://github.com/acme/app",
        ] {
            assert_eq!(remote_id(address).as_deref(), Some("github.com/acme/app"), "{address}");
        }
        assert_eq!(
            remote_id("git@ssh.dev.azure.com:v3/acme/My%20Team/app"),
            remote_id("https://acme@dev.azure.com/acme/My%20Team/_git/app"),
        );
    }

    #[test]
    fn normalize_id_converts_git_addresses_and_keeps_ids() {
        for address in [
            "github.com/Acme/App.git/",
            "git@github.com:acme/app.git",
            "https://github.com/acme/app",
        ] {
            assert_eq!(normalize_id(address), "github.com/acme/app");
        }
        for id in ["Team/App", "local:1f:/home/a@b.c/App", "dev.azure.com/acme/my team/app"] {
            assert_eq!(normalize_id(id), id);
        }
    }

    #[test]
    fn local_paths_are_not_remotes() {
        for address in ["/srv/app.git", "../app", "./a:b", "file:///srv/app"] {
            assert_eq!(remote_id(address), None, "{address}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn credentials_never_reach_the_id(
            user in "[a-z@.]{1,9}",
            secret in "[A-Za-z0-9:@!$%_-]{0,30}",
        ) {
            let id = remote_id(&format!("https://{user}:{secret}@example.com/group/sub/app.git"));
            prop_assert_eq!(id.as_deref(), Some("example.com/group/sub/app"));
        }
    }
}
