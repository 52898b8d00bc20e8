//! Job records. `jobs/QUEUE/REVISION` is part 0, and `jobs/QUEUE.PART/REVISION` any other. The highest revision counts.
//!
//! A write links a draft to the next revision's name, which only one writer can do. So a holder that was frozen in
//! the middle of a write, and evicted, cannot undo what a later one has recorded.

use std::fs::File;

use tokio::task::spawn_blocking;

use super::counter::now;
use super::dir::Dir;
use super::layout::{Entry, JOBS, QueueId};
use super::store::Store;
use super::{ATTEMPTS, queue};
use crate::backend::{Fault, Health, Key, Reply, StoredJob};
use crate::name::Name;

fn folder_name(id: &QueueId, part: u32) -> String {
    if part == 0 { id.as_str().into() } else { format!("{}.{part}", id.as_str()) }
}

pub(super) fn read(store: Option<&Store>, name: &Name, part: u32) -> Result<Reply, Fault> {
    let jobs = store.map(|store| store.root.dir(JOBS)).transpose()?.flatten();
    let folder = jobs.map(|jobs| jobs.dir(&folder_name(&QueueId::of(name), part))).transpose()?.flatten();
    let found = folder.as_ref().map(read_newest).transpose()?.flatten();
    Ok(Reply::Job(StoredJob { found, now_ms: Some(now() / 1000) }))
}

fn read_newest(folder: &Dir) -> Result<Option<(u64, Vec<u8>)>, Fault> {
    for _ in 0..ATTEMPTS {
        let Some(revision) = newest(folder)? else { return Ok(None) };
        match folder.read(&revision.to_string())? {
            Some((record, _)) => return Ok(Some((revision, record))),
            // It is no regular file, so the record counts as damaged.
            None if folder.kind(&revision.to_string())?.is_some() => return Ok(Some((revision, Vec::new()))),
            None => {}
        }
    }
    Err(folder.contended(""))
}

fn newest(folder: &Dir) -> Result<Option<u64>, Fault> {
    let mut newest = None;
    folder.list(|file| newest = newest.max(revision_of(file)))?;
    Ok(newest)
}

fn revision_of(file: &str) -> Option<u64> {
    file.parse().ok().filter(|revision: &u64| revision.to_string() == file)
}

pub(super) async fn write(
    store: &Store,
    name: &Name,
    part: u32,
    holder: Option<&Key>,
    revision: Option<u64>,
    record: Option<&str>,
) -> Result<Reply, Fault> {
    let id = QueueId::of(name);
    let is_there = || match holder.map(|holder| Entry::parse(holder)) {
        Some(Some(entry)) => Ok(queue::health(&store.root, &id, entry)? != Health::Gone),
        Some(None) => Ok(false),
        None => Ok::<_, Fault>(true),
    };
    let (jobs, folder_name) = (store.root.make_dir(JOBS)?, folder_name(&id, part));
    let folder = jobs.make_dir(&folder_name)?;
    let Some(record) = record else {
        // Listed while the entry is still there, so that no later holder's revision is among them.
        let files = list_below(&folder, None)?;
        let reply = if is_there()? { remove(&folder, files).map(|()| Reply::Done)? } else { Reply::Evicted };
        jobs.remove_dir(&folder_name);
        return Ok(reply);
    };

    let draft = format!("{}.draft", uuid::Uuid::new_v4().simple());
    let next = revision.map_or(1, |it| it.saturating_add(1));
    let Some(file) = folder.create(&draft, record)? else { return Ok(Reply::Changed) };
    sync(&folder, vec![file]).await?;
    if !is_there()? {
        folder.remove(&draft)?;
        jobs.remove_dir(&folder_name);
        return Ok(Reply::Evicted);
    }
    if !folder.link(&draft, &next.to_string())? || newest(&folder)? != Some(next) {
        folder.remove(&draft)?;
        return Ok(Reply::Changed);
    }
    // Unlike an entry, a record has to outlast a power cut.
    let created = if revision.is_none() { &[&jobs, &store.root][..] } else { &[] };
    let folders = [&folder].into_iter().chain(created.iter().copied());
    sync(&folder, folders.map(Dir::duplicate).collect::<Result<_, _>>()?).await?;
    remove(&folder, list_below(&folder, Some(next))?)?;
    Ok(Reply::Done)
}

/// Drafts and the revisions below `kept`, or all. The newest is last, so that removing them uncovers no older one.
fn list_below(folder: &Dir, kept: Option<u64>) -> Result<Vec<String>, Fault> {
    let mut files = Vec::new();
    folder.list(|file| files.push((revision_of(file), file.to_owned())))?;
    files.retain(|(revision, file)| {
        revision.map_or(file.ends_with(".draft"), |it| kept.is_none_or(|kept| it < kept))
    });
    files.sort();
    Ok(files.into_iter().map(|(_, file)| file).collect())
}

fn remove(folder: &Dir, files: Vec<String>) -> Result<(), Fault> {
    files.iter().try_for_each(|file| folder.remove(file).map(drop))
}

/// On another thread, since a disk can take long.
async fn sync(folder: &Dir, files: Vec<File>) -> Result<(), Fault> {
    let synced = spawn_blocking(move || files.iter().try_for_each(File::sync_all)).await;
    synced.unwrap_or_else(|error| Err(error.into())).map_err(|error| folder.fault("", error))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::Local;
    use super::super::access::Access;
    use super::*;

    #[tokio::test]
    async fn a_first_write_by_a_holder_that_has_gone_leaves_no_folder() {
        let outside = tempfile::tempdir().unwrap();
        let path = outside.path().join("locks");
        let local = Local { path, home: None, access: Access::Private, lease: Duration::MAX, creates: true };
        let (store, name) = (Store::make(&local).unwrap(), Name::new("a").unwrap());
        for record in [Some("{}"), None] {
            let reply = write(&store, &name, 0, Some(&"gone".into()), None, record).await;
            assert!(matches!(reply, Ok(Reply::Evicted)), "{reply:?}");
            assert_eq!(std::fs::read_dir(local.path.join(JOBS)).unwrap().count(), 0);
        }
    }
}
