//! Compares shoal's cron parser with the API server's validation. No manager takes part.

use jiff::tz::TimeZone;
use shoal_cron::Schedule;

use super::{cron_job::cron_job, *};

#[rustfmt::skip]
const SCHEDULES: &[&str] = &[
    "", " ", "* * * *", "* * * * * *", " *\t*\n*\u{a0}*\u{85}* ", "*\u{200b}* * * * *", "59 23 31 12 6", "60 * * * *",
    "* 24 * * *", "* * 0 * *", "* * 32 * *", "* * * 13 *", "* * * * 7", "* * L * *", "* * * * 1#2", "* * * * FRİ",
    "* * * * monday", "* * * * sat-sun", "*/9223372036854775807 * * * *", "*/9223372036854775808 * * * *",
    "@yearly", "@annually", "@monthly", "@weekly", "@daily", "@midnight", "@hourly", "@reboot", "@Daily", "@daily ",
    " @daily", "@every", "@every ", "@every  1s", "@every\t1s", "@every 0", "@every -0", "@every 00", "@every 1\u{b5}s",
    "@every 1\u{3bc}s", "@every 9223372036854775807ns", "@every 9223372036854775808ns", "@every -9223372036854775808ns",
    "@every 2562047h47m16.854775807s", "@every 2562047h47m16.854775808s", "@every 0.00000000000000000000000001h",
];

const FIELD_PARTS: &[&str] = &["*", "?", "0", "1", "03", "+5", "12", "31", "-", "-", "/", "/", ",", "JAN", "sat", "x"];
const DURATION_PARTS: &[&str] = &["0", "1", "25", "1", ".", "-", "+", "h", "m", "s", "ms", "us", "ns", "d", " "];

const ZONES: &[&str] = &[
    "UTC",
    "utc",
    "Etc/GMT+5",
    "Europe/Kyiv",
    "europe/kyiv",
    "US/Pacific",
    "EST5EDT",
    "Europe",
    "Mars/Olympus",
    "+01:00",
];

/// Each one costs the server a request.
const RANDOM_SCHEDULES: usize = 400;

pub fn tests() -> Vec<Test> {
    tests![the_parser_accepts_what_the_api_server_does, the_time_zones_are_the_api_server_s]
}

async fn is_valid(t: &Context, spec: Value) -> Result<bool> {
    let path = format!("/apis/batch/v1/namespaces/{}/cronjobs?dryRun=All", t.namespace());
    let request = http::Request::post(path).body(serde_json::to_vec(&cron_job(spec))?)?;
    match t.client().request::<Value>(request).await.map_err(anyhow::Error::from) {
        Ok(_) => Ok(true),
        Err(error) if status_code(&error) == Some(422) => Ok(false),
        Err(error) => Err(error),
    }
}

fn random_schedule(random: &mut fastrand::Rng) -> String {
    let (place, length) = (random.usize(..7), random.usize(1..5));
    let mut text = |parts: &[&'static str]| (0..length).map(|_| parts[random.usize(..parts.len())]).collect::<String>();
    let mut fields = ["*"; 5].map(String::from);
    match fields.get_mut(place) {
        Some(field) => *field = text(FIELD_PARTS),
        None => return format!("@every {}", text(DURATION_PARTS)),
    }
    fields.join(" ")
}

async fn the_parser_accepts_what_the_api_server_does(t: Context) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let generated = std::iter::repeat_with(|| random_schedule(&mut random)).take(RANDOM_SCHEDULES);
    let mut accepted = 0;
    for schedule in SCHEDULES.iter().map(ToString::to_string).chain(generated) {
        let parsed = Schedule::parse(&schedule, TimeZone::UTC);
        assert_eq!(parsed.is_ok(), is_valid(&t, json!({"schedule": schedule})).await?, "{schedule:?}: {parsed:?}");
        accepted += usize::from(parsed.is_ok());
    }
    assert!(accepted > RANDOM_SCHEDULES / 10, "only {accepted} of the schedules are valid");
    Ok(())
}

async fn the_time_zones_are_the_api_server_s(t: Context) -> Result<()> {
    for zone in ZONES {
        let valid = is_valid(&t, json!({"schedule": "@daily", "timeZone": zone})).await?;
        assert_eq!(shoal_cron::time_zone(zone).is_ok(), valid, "{zone}");
    }
    Ok(())
}
