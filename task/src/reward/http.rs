//! A reward behind a URL: one POST for each completion, tried again while the fault may pass.

use std::ops::Range;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use reqwest::blocking::Client;
use reqwest::{StatusCode, Url};
use serde::Serialize;
use serde_json::Value;
use stagger_common::config::Rewards;

use super::{Case, Pool, Row, Verdict};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const RETRIES: u32 = 5;

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    row: Row<'a>,
    completion: &'a str,
    answer: &'a str,
}

pub fn pool(settings: &Rewards, url: &str, verdicts: &Sender<Verdict>) -> Result<Pool> {
    let (client, url, timeout) =
        (Client::builder().build()?, Url::parse(url)?, Duration::from_secs_f64(settings.timeout_s));
    let scorer = move |case: &Case, samples: Range<usize>| {
        let body = serde_json::to_string(&Body {
            row: case.row()?,
            completion: &case.texts[samples.start],
            answer: &case.answer,
        })?;
        Ok(vec![score(&post(&client, &url, &body, timeout)?)?])
    };
    Ok(Pool::new(std::iter::repeat_n(scorer, settings.http_concurrency), false, verdicts))
}

fn post(client: &Client, url: &Url, body: &str, timeout: Duration) -> Result<String> {
    let (deadline, mut retries) = (Instant::now() + timeout, 0);
    loop {
        let request = client.post(url.clone()).header("content-type", "application/json").body(body.to_owned());
        let reply = request.timeout(deadline.saturating_duration_since(Instant::now())).send();
        let (error, may_pass) = match reply.and_then(|reply| Ok((reply.status(), reply.text()?))) {
            Ok((status, text)) if status.is_success() => return Ok(text),
            Ok((status, text)) => {
                let busy = [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
                (anyhow!("{status}: {}", text.trim()), busy || status.is_server_error())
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

fn score(reply: &str) -> Result<Option<f64>> {
    let value: Option<Value> = serde_json::from_str(reply).ok();
    match value.as_ref().map(|value| value.get("reward").or(value.get("score")).unwrap_or(value)) {
        Some(Value::Null) => Ok(None),
        Some(Value::Number(number)) => Ok(number.as_f64()),
        _ => bail!(r#"the reply must be a number, or an object with a "reward", and was: {reply}"#),
    }
}
