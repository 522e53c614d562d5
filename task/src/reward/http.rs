//! A reward behind a URL: one POST for each completion, tried again while the fault may pass.

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use regex::Regex;
use reqwest::blocking::Client;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{StatusCode, Url};
use serde::Serialize;
use serde_json::Value;
use stagger_common::Logged;
use stagger_common::config::{Rewards, keys};

use super::score::Score;
use super::{Case, Pool, Row, Verdict};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const RETRIES: u32 = 5;

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    row: Row<'a>,
    completion: &'a str,
    answer: &'a str,
    /// Of an episode.
    #[serde(skip_serializing_if = "Option::is_none")]
    messages: Option<Vec<serde_json::Value>>,
}

pub fn pool(settings: &Rewards, url: &str, verdicts: &Sender<Verdict>) -> Result<Pool> {
    ensure!(
        !url.contains(keys::MARK),
        "its URL may hold a key, so this config has only the host, and {} is not beside it; give `--reward` again",
        keys::FILE
    );
    let mut secrets: Vec<String> = keys::found_in(url).into_iter().map(str::to_owned).collect();
    let headers = headers(&settings.http_headers, &mut secrets).context("`rewards.http_headers`")?;
    let (url, timeout) = (Url::parse(url)?, Duration::from_secs_f64(settings.timeout_s));
    // A redirect would take the headers and the password to whatever host it names.
    let (origin, is_open) = (url.origin(), headers.is_empty() && !url.authority().contains('@'));
    let redirects = Policy::custom(move |next| {
        if is_open || next.url().origin() == origin { Policy::default().redirect(next) } else { next.stop() }
    });
    let client = Client::builder().default_headers(headers).redirect(redirects).referer(false).build()?;
    let scorer = move |case: &Case, samples: Range<usize>| {
        let body = serde_json::to_string(&Body {
            row: case.row()?,
            completion: &case.texts[samples.start],
            answer: &case.answer,
            messages: super::conversation_of(&case.samples[samples.start]),
        })?;
        // A service may repeat the key that it refuses.
        let hide = |text: String, key: &String| if key.len() > 3 { text.replace(key, keys::MARK) } else { text };
        let shown = |reply: &str| secrets.iter().fold(reply.trim().to_owned(), hide);
        let reply = post(&client, &url, &body, timeout, shown)?;
        Ok(vec![score(&reply).map_err(|problem| anyhow!("{problem}, and was: {}", shown(&reply)))?])
    };
    Ok(Pool::new(std::iter::repeat_n(scorer, settings.http_concurrency), false, verdicts))
}

/// Adds to `secrets` what it reads from the environment.
fn headers(setting: &str, secrets: &mut Vec<String>) -> Result<HeaderMap> {
    let (variable, mut headers) = (Regex::new(r"\$(?:(\w+)|\{(\w+)\})")?, HeaderMap::new());
    for line in setting.lines().filter(|line| !line.trim().is_empty()) {
        let (name, written) = line.split_once(':').context("write each as in `Authorization: Bearer $JUDGE_KEY`")?;
        ensure!(
            variable.is_match(written) || !keys::is_key(name.trim(), written.trim()),
            "`{name}` seems to hold a key, which would be stored with the run; put it in the environment, and write `$NAME` here"
        );
        let (mut value, mut done) = (String::new(), 0);
        for found in variable.captures_iter(written) {
            let (place, (_, [name])) = (found.get_match().range(), found.extract());
            let secret = std::env::var(name).ok().filter(|secret| !secret.trim().is_empty());
            let secret = secret.with_context(|| format!("the environment has no {name}"))?;
            value.extend([&written[done..place.start], secret.trim()]);
            secrets.push(secret.trim().into());
            done = place.end;
        }
        let value = HeaderValue::try_from((value + &written[done..]).trim());
        headers.append(HeaderName::try_from(name.trim())?, value.with_context(|| format!("the value of `{name}`"))?);
    }
    Ok(headers)
}

fn post(client: &Client, url: &Url, body: &str, timeout: Duration, shown: impl Fn(&str) -> String) -> Result<String> {
    let (deadline, mut retries) = (Instant::now() + timeout, 0);
    loop {
        let request = client.post(url.clone()).header("content-type", "application/json").body(body.to_owned());
        let reply = request.timeout(deadline.saturating_duration_since(Instant::now())).send();
        let (error, may_pass) = match reply.and_then(|reply| Ok((reply.status(), reply.text()?))) {
            Ok((status, text)) if status.is_success() => return Ok(text),
            Ok((status, text)) => {
                let busy = [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
                (anyhow!("{status}: {}", shown(&text)), busy || status.is_server_error())
            }
            Err(error) if error.is_timeout() => bail!("no answer within {timeout:?} (`rewards.timeout_s`)"),
            // A URL may hold a key.
            Err(error) => (error.without_url().into(), true),
        };
        let pause = FIRST_PAUSE * 2_u32.pow(retries);
        if !may_pass || retries == RETRIES || Instant::now() + pause >= deadline {
            return Err(error);
        }
        std::thread::sleep(pause);
        retries += 1;
    }
}

/// A reply means what the same value means from a Python function. Python writes `NaN` and `Infinity` into its JSON.
fn score(reply: &str) -> Result<Score> {
    static NOT_FINITE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|-?(?i:nan|inf(?:inity)?)"#).expect("a valid pattern"));
    let strict = NOT_FINITE.replace_all(reply, |found: &regex::Captures| match &found[0] {
        string if string.starts_with('"') => string.to_owned(),
        word if word.to_lowercase().ends_with("nan") => "null".to_owned(),
        _ => r#""Infinity""#.to_owned(),
    });
    let value: Option<Value> = serde_json::from_str(&strict).ok();
    let fields = value.as_ref().and_then(Value::as_object);
    let key = ["reward", "score"].into_iter().find(|key| fields.is_some_and(|fields| fields.contains_key(*key)));
    let score = match value.as_ref().map(|value| key.map_or(value, |key| &value[key])) {
        Some(Value::Null) => None,
        Some(Value::Number(number)) => number.as_f64(),
        Some(Value::Bool(is_right)) => Some((*is_right).into()),
        Some(value) if value == "Infinity" => bail!("the score must not be infinite"),
        _ => bail!(r#"the reply must be a number, or an object with a "reward""#),
    };
    // Text is not logged, since it may repeat a key.
    let is_figure = |(name, value): &(&String, &Value)| key != Some(name) && (value.is_number() || value.is_boolean());
    let figures = fields.into_iter().flatten().filter(is_figure);
    let logged = figures.map(|(name, value)| Logged { name: name.clone(), json: value.to_string(), weight: 1.0 });
    Ok(Score { value: score, logged: logged.collect() })
}
