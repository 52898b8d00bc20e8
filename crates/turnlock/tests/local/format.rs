//! Format 1, written raw. These files must be understood for good.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant, SystemTime};

use testbed::PATIENCE;
use turnlock::{Entry, ErrorKind, Mode, Origin};

use crate::site::{Site, ask, assert_busy, names_in, soon, ticket, until};

const NAME: &str = "库存/42";
const QUEUE: &str = "731b3703ef8c72898187eb475e99568c0423bcdaf112dece3f69903993fbb671";
const SESSION: &str = "0123456789abcdef";

const EXCLUSIVE: &str =
    r#"{"v":1,"mode":"exclusive","label":"reindex","host":"db1","user":"ops","pid":41,"lease_ms":30000}"#;
const SHARED: &str =
    r#"{"v":1,"mode":"shared","label":"","host":"db1","user":"ops","pid":41,"lease_ms":30000}"#;
const PERMIT: &str =
    r#"{"v":1,"mode":"permit","permits":3,"label":"","host":"db1","user":"ops","pid":41,"lease_ms":30000}"#;

/// Centuries ahead of the clock, so that only the counter can keep tokens rising.
const TICKET: i64 = 9_000_000_000_000_000;

fn stored(record: &str) -> String {
    format!("{NAME}\n{record}\n")
}

#[tokio::test]
async fn format_1_is_read_whole() {
    let site = Site::new();
    let session = site.session(SESSION);
    site.write(&format!("counter/9000000000000002.{QUEUE}.{SESSION}.2"), "");
    let holder = site.write(&format!("{QUEUE}/9000000000000000.{SESSION}"), stored(EXCLUSIVE));
    site.write(&format!("{QUEUE}/9000000000000000.{SESSION}.broken"), "");
    site.write(&format!("{QUEUE}/9000000000000001.{SESSION}"), stored(SHARED));
    site.write(&format!("{QUEUE}/9000000000000001.{SESSION}.waits.9000000000000000.9000000000000000"), "");
    site.write(&format!("{QUEUE}/9000000000000002.{SESSION}"), stored(PERMIT));
    let hour = Duration::from_secs(3600);
    fs::File::open(holder).unwrap().set_modified(SystemTime::now() - hour).unwrap();

    let client = site.client().await;
    let [status] = &client.list("库").await.unwrap()[..] else { panic!("not one name") };
    assert_eq!(status.name(), NAME);
    let [holder] = status.holders() else { panic!("{status:?}") };
    assert_eq!((holder.label(), holder.host(), holder.user()), (Some("reindex"), Some("db1"), Some("ops")));
    assert_eq!((holder.pid(), holder.origin()), (Some(41), Origin::Turnlock));
    assert!((hour..2 * hour).contains(&holder.age().unwrap()));
    let brief = |entry: &Entry| (ticket(entry.token().unwrap()), entry.mode(), entry.is_broken());
    assert_eq!(brief(holder), (TICKET, Mode::Exclusive, true));
    assert_eq!(status.waiters().iter().map(Entry::mode).collect::<Vec<_>>(), [Mode::Shared, Mode::Permit(3)]);

    assert_busy(&client, NAME).await;
    session.unlock().unwrap();
    let guard = client.lock(NAME).try_now().await.unwrap();
    assert!(ticket(guard.token()) > TICKET + 2);
    guard.release().await.unwrap();
    until("the dead session's files to go", || site.is_idle(1)).await;
}

/// The files of a process that is frozen between taking its ticket and publishing its entry.
#[tokio::test]
async fn a_draft_with_a_ticket_keeps_its_place() {
    let site = Site::new();
    let _session = site.session(SESSION);
    site.write(&format!("counter/{TICKET}.{QUEUE}.{SESSION}.7"), "");
    site.write(&format!("{QUEUE}/{SESSION}.7.draft"), stored(EXCLUSIVE));
    let client = site.client().await;
    let _other = client.lock("other").try_now().await.unwrap();
    assert_eq!(names_in(&site.queue(NAME)), [format!("{TICKET}.{SESSION}")]);
    assert_busy(&client, NAME).await;
}

#[tokio::test]
async fn a_draft_without_a_ticket_holds_nothing_and_goes_with_its_session() {
    let site = Site::new();
    let session = site.session(SESSION);
    site.write(&format!("{QUEUE}/{SESSION}.7.draft"), "");
    let client = site.client().await;
    client.lock(NAME).try_now().await.unwrap().release().await.unwrap();
    assert_eq!(names_in(&site.queue(NAME)).len(), 1);
    session.unlock().unwrap();
    until("the sweep", || site.is_idle(1)).await;
}

/// Gives `SESSION` a bell, and returns what reads the tickets that were rung since.
fn hang_bell(site: &Site) -> impl Fn() -> Vec<i64> + use<> {
    let bell = site.root.join(format!("sessions/{SESSION}.bell"));
    rustix::fs::mkfifoat(rustix::fs::CWD, &bell, 0o600.into()).unwrap();
    let bell = fs::File::options().read(true).write(true).open(bell).unwrap();
    rustix::io::ioctl_fionbio(&bell, true).unwrap();
    move || {
        let mut rings = [0; 1024];
        let length = rustix::io::read(&bell, &mut rings).unwrap();
        rings[..length].as_chunks().0.iter().map(|&ring| i64::from_be_bytes(ring)).collect()
    }
}

#[tokio::test]
async fn a_release_rings_the_next_entry_and_those_who_asked() {
    let site = Site::new();
    let (_session, rings) = (site.session(SESSION), hang_bell(&site));
    let guard = site.client().await.lock(NAME).await.unwrap();
    let first = ticket(guard.token());
    for waiter in first + 1..=first + 50 {
        site.write(&format!("{QUEUE}/{waiter}.{SESSION}"), stored(SHARED));
    }
    site.write(&format!("{QUEUE}/{}.{SESSION}.waits.{first}.{first}", first + 2), "");
    site.write(&format!("{QUEUE}/{0}.{SESSION}.waits.{1}.{1}", first + 4, first + 3), "");
    guard.release().await.unwrap();
    assert_eq!(rings(), [first + 1, first + 2]);
}

#[tokio::test]
async fn only_the_head_of_a_queue_tells_the_next_that_it_is_first() {
    for is_head in [true, false] {
        let site = Site::new();
        let (_session, rings) = (site.session(SESSION), hang_bell(&site));
        if !is_head {
            site.write(&format!("{QUEUE}/5.{SESSION}"), stored(SHARED));
        }
        let guard = site.client().await.lock_shared(NAME).await.unwrap();
        let ours = site.entries(NAME).into_iter().find(|entry| entry.extension().unwrap() != SESSION);
        let heir = format!("{TICKET}.{SESSION}");
        site.write(&format!("{QUEUE}/{heir}"), stored(EXCLUSIVE));
        fs::write(ours.unwrap().with_added_extension("next"), &heir).unwrap();
        guard.release().await.unwrap();
        assert_eq!(rings(), [TICKET]);
        let left =
            if is_head { [heir.clone(), format!("{heir}.first")] } else { [format!("5.{SESSION}"), heir] };
        assert_eq!(names_in(&site.queue(NAME)), left);
    }
}

#[tokio::test]
async fn what_we_write_is_format_1() {
    let site = Site::new();
    let client = turnlock::connect(&site.url("fairness=strict")).await.unwrap();
    let guard = client.lock(NAME).label("reindex").await.unwrap();
    let _waiting = ask(&client, NAME);
    site.until_waiting(NAME, 1).await;
    let _reading = tokio::spawn(client.lock_shared(NAME).into_future());
    site.until_waiting(NAME, 2).await;
    let _breaking = tokio::spawn(client.break_lock(NAME, guard.token()).into_future());
    let is_marked = |files: Vec<String>| files.len() == 6 && files[1].ends_with(".broken");
    until("the mark, under its last name alone", || is_marked(names_in(&site.queue(NAME)))).await;

    let sessions = site.root.join("sessions");
    let [session, bell] = &names_in(&sessions)[..] else { panic!("not two files") };
    assert_eq!(*session, format!("{:016x}", u64::from_str_radix(session, 16).unwrap()));
    assert_eq!(*bell, format!("{session}.bell"));
    assert!(fs::metadata(sessions.join(bell)).unwrap().file_type().is_fifo());
    assert!(fs::File::open(sessions.join(session)).unwrap().try_lock_shared().is_err());

    let [count] = &names_in(&site.root.join("counter"))[..] else { panic!("not one file") };
    let status = client.status(NAME).await.unwrap();
    let (first, second) = (ticket(guard.token()), ticket(status.waiters()[0].token().unwrap()));
    let third = count.split('.').next().unwrap();
    assert_eq!(*count, format!("{third}.{QUEUE}.{session}.2"));
    let files = [
        format!("{first}.{session}"),
        format!("{first}.{session}.broken"),
        format!("{first}.{session}.next"),
        format!("{second}.{session}"),
        format!("{third}.{session}"),
        format!("{third}.{session}.waits.{second}.{second}"),
    ];
    assert_eq!(names_in(&site.queue(NAME)), files);
    assert_eq!(fs::read_to_string(site.queue(NAME).join(&files[2])).unwrap(), files[3]);

    let holder = &status.holders()[0];
    let record = EXCLUSIVE
        .replace(":41", &format!(":{}", std::process::id()))
        .replace(r#""ops""#, &format!("{:?}", holder.user().unwrap()))
        .replace(r#""db1""#, &format!("{:?}", holder.host().unwrap()));
    assert_eq!(fs::read_to_string(site.queue(NAME).join(&files[0])).unwrap(), stored(&record));
}

/// A holder asks for the reason only once, as soon as it sees the mark.
#[tokio::test]
async fn a_mark_has_its_reason_from_the_start() {
    let site = Site::new();
    // With a short lease, the holder could obey the break and remove the mark before it is read.
    let client = turnlock::connect(&site.url("lease=1h")).await.unwrap();
    for _ in 0..100 {
        let guard = client.lock(NAME).await.unwrap();
        let mark = site.entries(NAME)[0].with_added_extension("broken");
        let breaking = tokio::spawn(client.break_lock(NAME, guard.token()).reason("it hangs").into_future());
        // It never sleeps, since a file that is written in place stays empty only for microseconds.
        let first_sight = tokio::task::spawn_blocking(move || {
            let start = Instant::now();
            let tries = std::iter::repeat_with(|| fs::read_to_string(&mark));
            tries.take_while(|_| start.elapsed() < PATIENCE).find_map(Result::ok)
        });
        let record = first_sight.await.unwrap().unwrap();
        assert!(record.contains("it hangs"), "{record:?}");
        breaking.abort();
        // Whether it has heard of the break yet does not matter here.
        let _ = guard.release().await;
    }
    until("the marks to go", || site.is_idle(1)).await;
}

/// The file of a breaker that was killed before its mark was in place.
#[tokio::test]
async fn an_unfinished_mark_breaks_nothing_and_goes_with_its_entry() {
    let site = Site::new();
    let client = site.client().await;
    let guard = client.lock(NAME).await.unwrap();
    fs::write(site.entries(NAME)[0].with_added_extension("marking.7"), EXCLUSIVE).unwrap();
    assert!(!client.status(NAME).await.unwrap().holders()[0].is_broken());
    guard.release().await.unwrap();
    until("its file to go", || site.is_idle(1)).await;
}

#[tokio::test]
async fn what_cannot_be_read_holds_exclusively() {
    let newer = stored(&SHARED.replace(r#""v":1"#, r#""v":2"#));
    let cut_short = stored(&SHARED[..30]);
    for content in [newer.as_bytes(), cut_short.as_bytes(), b"", b"\xff\x00\n\xfe", &vec![b'['; 1 << 20]] {
        let site = Site::new();
        let _session = site.session(SESSION);
        site.write(&format!("{QUEUE}/5.{SESSION}"), content);
        let client = site.client().await;
        assert_eq!(client.lock_shared(NAME).try_now().await.unwrap_err().kind(), ErrorKind::Busy);
        let status = client.status(NAME).await.unwrap();
        let [holder] = status.holders() else { panic!("{status:?}") };
        assert_eq!((holder.mode(), holder.origin()), (Mode::Exclusive, Origin::Unreadable));
        assert_eq!(client.list("").await.unwrap().len(), usize::from(content.starts_with(NAME.as_bytes())));

        assert!(client.break_lock(NAME, holder.token().unwrap()).force().await.unwrap());
        drop(soon(client.lock_shared(NAME)).await.unwrap());
    }
}

#[tokio::test]
async fn file_names_are_short_and_in_one_case() {
    let site = Site::new();
    let client = site.client().await;
    let _guards =
        client.lock_all(["a", "A", "..", &"é".repeat(127), &"/".repeat(255)]).try_now().await.unwrap();
    let files = names_in(&site.root);
    assert_eq!(files.len(), 5 + 2);
    assert!(files.iter().all(|file| file.len() <= 64 && *file == file.to_lowercase() && file.is_ascii()));
}
