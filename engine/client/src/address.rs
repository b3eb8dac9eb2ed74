//! A server's URL, as people write it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use reqwest::Url;

/// Where a server's routes start: what comes before `/v1`.
#[derive(Clone, Debug)]
pub struct Address(Url);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let whole = if text.contains("://") { text.into() } else { format!("http://{text}") };
        let mut url = Url::parse(&whole).map_err(|error| error.to_string())?;
        if !matches!(url.scheme(), "http" | "https") || url.query().is_some() {
            return Err("it must be an http or https URL with no query, such as http://127.0.0.1:8000".into());
        }
        let path = url.path().trim_end_matches('/').to_owned();
        let routes = ["/v1/chat/completions", "/v1/completions", "/v1"];
        url.set_path(routes.into_iter().find_map(|route| path.strip_suffix(route)).unwrap_or(&path));
        Ok(Self(url))
    }
}

impl Address {
    pub(crate) fn of(&self, route: &str) -> Url {
        let mut url = self.0.clone();
        url.set_path(&format!("{}{route}", self.0.path().trim_end_matches('/')));
        url
    }

    pub(crate) fn is_secure(&self) -> bool {
        self.0.scheme() == "https"
    }

    pub(crate) fn is_loopback(&self) -> bool {
        let host = self.0.host_str().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }
}

/// Without any password.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0.origin().ascii_serialization(), self.0.path().trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_leads_to_the_same_routes() {
        for text in [
            "gate:81/team/md",
            "http://gate:81/team/md/",
            " http://gate:81/team/md/v1/",
            "gate:81/team/md/v1/completions",
        ] {
            assert_eq!(text.parse::<Address>().unwrap().of("/v1/models").as_str(), "http://gate:81/team/md/v1/models");
        }
        assert_eq!("https://me:secret@host/v1".parse::<Address>().unwrap().to_string(), "https://host");
        assert!(["ftp://host", "", "host?key=1"].iter().all(|text| text.parse::<Address>().is_err()));
    }
}
