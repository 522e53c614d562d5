//! Requests to the Hub, each with a timeout and a few tries.
//!
//! hf-hub makes only the transfers from Xet. For the others it would store any reply as the file, and wait for ever.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hf_hub::{HFClient, HFError};
use reqwest::blocking::{self, RequestBuilder, Response};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, ETAG, LINK, LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;
use stagger_common::pulse;

use super::meter::Meter;
use super::{Kind, Repository, environment};

/// How long to wait after each failed try.
const WAITS_MS: [u64; 4] = [100, 200, 400, 800];
const MAX_REDIRECTS: usize = 10;

/// What the Hub says of a file.
pub(super) struct Remote {
    pub path: String,
    pub commit: String,
    /// Names its contents.
    pub etag: String,
    pub size: Option<u64>,
    pub is_on_xet: bool,
}

impl Remote {
    /// By its size, so that an error page which was once stored as the file does not pass for it.
    pub fn is_at(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|stored| self.size.is_none_or(|size| size == stored.len()))
    }
}

pub(super) struct Client<'a> {
    repository: Repository<'a>,
    kind: Kind,
    endpoint: Url,
    token: Option<String>,
    /// Neither follows redirects by itself, which would bring the token back at a second one within another host.
    describing: blocking::Client,
    fetching: blocking::Client,
}

impl<'a> Client<'a> {
    pub fn new(repository: Repository<'a>, kind: Kind) -> Result<Self> {
        // The timeout is for each read, so a long download only has to keep moving.
        let builder = |timeout: &str| {
            let agent = concat!("stagger/", env!("CARGO_PKG_VERSION"));
            blocking::Client::builder()
                .user_agent(agent)
                .redirect(Policy::none())
                .timeout(environment::timeout(timeout))
                .build()
        };
        let endpoint = environment::endpoint().parse().ok().filter(Url::has_host);
        Ok(Self {
            repository,
            kind,
            endpoint: endpoint.context("HF_ENDPOINT is no URL")?,
            token: environment::token(),
            describing: builder("HF_HUB_ETAG_TIMEOUT")?,
            fetching: builder("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }

    /// The path of every file.
    pub fn list(&self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
        }
        let Repository { owner, name, .. } = self.repository;
        let mut first = self.url(["api", self.kind.plural(), owner, name, "tree", self.repository.revision_or_main()]);
        first.set_query(Some("recursive=true"));
        let (mut paths, mut next) = (Vec::new(), Some(first));
        while let Some(url) = next {
            let page = ask(|| self.fetch(&url, 0))?;
            let links = header(&page, LINK.as_str()).unwrap_or_default();
            let link = links.split(',').find(|link| link.contains(r#"rel="next""#));
            next = link.and_then(|link| url.join(link.split(['<', '>']).nth(1)?).ok());
            let entries: Vec<Entry> =
                serde_json::from_reader(std::io::BufReader::new(page)).context("its list of files")?;
            paths.extend(entries.into_iter().filter(|entry| entry.r#type == "file").map(|entry| entry.path));
        }
        Ok(paths)
    }

    pub fn describe(&self, path: &str) -> Result<Remote> {
        let mut url = self.file_url(self.repository.revision_or_main(), path);
        for _ in 0..MAX_REDIRECTS {
            let reply = ask(|| send(self.request(&self.describing, Method::HEAD, &url)))?;
            let header = |name: &str| header(&reply, name);
            // A renamed repository, or the Hub's own store of small files. The redirect to a large file describes it.
            if let Some(place) = header(LOCATION.as_str()).filter(|place| place.starts_with('/')) {
                url = url.join(place)?;
                continue;
            }
            let etag = header("x-linked-etag").or(header(ETAG.as_str())).context("the reply has no ETag")?;
            let own_size = header(CONTENT_LENGTH.as_str()).filter(|_| reply.status().is_success());
            return Ok(Remote {
                path: path.into(),
                commit: header("x-repo-commit").context("the reply names no commit")?.into(),
                etag: etag.trim_start_matches("W/").trim_matches('"').into(),
                size: header("x-linked-size").or(own_size).and_then(|size| size.parse().ok()),
                is_on_xet: header("x-xet-hash").is_some() && !environment::is_on(&["HF_HUB_DISABLE_XET"]),
            });
        }
        bail!("the Hub redirects {path} in a circle")
    }

    /// Writes the whole of a file to `destination`, or fails. A transfer that breaks off goes on where it was.
    pub fn download(&self, remote: &Remote, destination: &Path, meter: &Meter) -> Result<()> {
        let url = self.file_url(&remote.commit, &remote.path);
        let file = File::create(destination)?;
        loop {
            let held = file.metadata()?.len();
            match with_tries(|| self.append(&url, &file, meter), is_outage) {
                Ok(()) => break,
                // Tries that brought some of it do not count.
                Err(error) if is_outage(&error) && file.metadata()?.len() > held => {}
                Err(error) => return Err(error),
            }
        }
        let got = file.metadata()?.len();
        let size = remote.size.unwrap_or(got);
        ensure!(got == size, "{got} bytes came, and the file has {size}");
        Ok(file.sync_all()?)
    }

    fn append(&self, url: &Url, mut file: &File, meter: &Meter) -> Result<()> {
        let mut reply = self.fetch(url, file.stream_position()?)?;
        ensure!(reply.status().is_success(), "the reply is {}", reply.status());
        if reply.status() != StatusCode::PARTIAL_CONTENT {
            file.set_len(0)?;
            file.rewind()?;
        }
        let mut buffer = vec![0; 1 << 18];
        while let count @ 1.. = reply.read(&mut buffer).context(BrokeOff)? {
            file.write_all(&buffer[..count])?;
            meter.set(file.stream_position()?);
            pulse::beat();
        }
        Ok(())
    }

    /// Into the cache. Xet fetches a large file in many streams, and checks each piece.
    pub fn download_from_xet(&self, remote: &Remote, meter: &Meter) -> Result<()> {
        let mut builder = HFClient::builder().endpoint(environment::endpoint()).cache_dir(environment::cache());
        if let Some(token) = &self.token {
            builder = builder.token(token);
        }
        let (client, Repository { owner, name, .. }) = (builder.build_sync()?, self.repository);
        let (path, commit) = (&remote.path, &remote.commit);
        loop {
            let stored = match self.kind {
                Kind::Model => client
                    .model(owner, name)
                    .download_file()
                    .filename(path)
                    .revision(commit)
                    .progress(meter.clone())
                    .send(),
                Kind::DataSet => client
                    .dataset(owner, name)
                    .download_file()
                    .filename(path)
                    .revision(commit)
                    .progress(meter.clone())
                    .send(),
            };
            match stored {
                Err(HFError::CacheLockTimeout { .. }) => self.repository.note_waiting(),
                stored => return Ok(stored.map(drop)?),
            }
        }
    }

    fn file_url(&self, revision: &str, path: &str) -> Url {
        let Repository { owner, name, .. } = self.repository;
        let section = (self.kind == Kind::DataSet).then_some(self.kind.plural());
        self.url(section.into_iter().chain([owner, name, "resolve", revision]).chain(path.split('/')))
    }

    fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("it has a host").pop_if_empty().extend(segments);
        url
    }

    /// From this byte on, wherever it is redirected to.
    fn fetch(&self, url: &Url, start: u64) -> Result<Response> {
        let mut url = url.clone();
        for _ in 0..MAX_REDIRECTS {
            let request = self.request(&self.fetching, Method::GET, &url);
            let reply = send(if start > 0 { request.header(RANGE, format!("bytes={start}-")) } else { request })?;
            match header(&reply, LOCATION.as_str()).filter(|_| reply.status().is_redirection()) {
                Some(place) => url = url.join(place)?,
                None => return Ok(reply),
            }
        }
        bail!("the Hub redirects in a circle")
    }

    /// Only the Hub itself gets the token.
    fn request(&self, client: &blocking::Client, method: Method, url: &Url) -> RequestBuilder {
        let request = client.request(method, url.clone()).header(ACCEPT_ENCODING, "identity");
        match self.token.as_ref().filter(|_| url.origin() == self.endpoint.origin()) {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the transfer broke off")]
struct BrokeOff;

/// Whether the same request might succeed later.
pub(super) fn is_outage(error: &anyhow::Error) -> bool {
    let is_passing = |status: StatusCode| status.is_server_error() || matches!(status.as_u16(), 408 | 429);
    error.is::<BrokeOff>()
        || error.downcast_ref().is_some_and(|error: &reqwest::Error| error.status().is_none_or(is_passing))
}

/// A Hub that has kept silent once is not waited for again, since the cache may stand in.
fn ask(attempt: impl Fn() -> Result<Response>) -> Result<Response> {
    let is_silent = |error: &anyhow::Error| error.downcast_ref().is_some_and(reqwest::Error::is_timeout);
    with_tries(attempt, |error| is_outage(error) && !is_silent(error))
}

fn with_tries<T>(attempt: impl Fn() -> Result<T>, may_pass: impl Fn(&anyhow::Error) -> bool) -> Result<T> {
    for wait in WAITS_MS {
        match attempt() {
            Err(error) if may_pass(&error) => std::thread::sleep(Duration::from_millis(wait)),
            outcome => return outcome,
        }
        pulse::beat();
    }
    attempt()
}

/// A redirect's URL is signed, so it stays out of messages.
fn send(request: RequestBuilder) -> Result<Response> {
    Ok(request.send().and_then(Response::error_for_status).map_err(reqwest::Error::without_url)?)
}

fn header<'r>(reply: &'r Response, name: &str) -> Option<&'r str> {
    reply.headers().get(name)?.to_str().ok()
}
