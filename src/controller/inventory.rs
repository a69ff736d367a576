//! Every volume and snapshot at once, for an operator and for metrics.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;
use serde::Serialize;

use super::{Controller, VolumeInfo, snapshot::source_of, status::problem_of};
use crate::{
    attachment::{self, Holder, Role},
    catalog::{Caller, Journal, Record, Session, VolumeId, graph, trailing_uuid},
    ceph::{Header, ImageRef, Pending},
    config::{Cluster, Strings},
    runtime::{Missing, Result, error, in_parallel, progress},
};

/// How many images are asked about at once: enough to keep the OSDs busy, and too few to hold up other calls.
const BATCH: usize = 128;

/// An image, with what is stored about it.
pub(super) struct Stock {
    pub image: ImageRef,
    pub header: Header,
    pub record: Option<Record>,
    pub attachment: Result<attachment::Record>,
}

#[derive(Clone, Serialize)]
pub struct Summary {
    #[serde(skip)]
    pub journal: Journal,
    pub name: String,
    pub id: String,
    pub cluster: String,
    pub image: String,
    pub size: u64,
    pub used: Option<u64>,
    pub created: Timestamp,
    pub holders: Vec<HolderSummary>,
    /// The ID of what it was copied from, which may since have been deleted.
    pub parent: Option<String>,
    /// The ID of the group snapshot that a snapshot is part of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// The KMS.
    pub encryption: Option<String>,
    pub problem: Option<String>,
}

#[derive(Clone, Serialize)]
pub struct HolderSummary {
    pub node: String,
    pub user: String,
    pub role: Role,
    pub transport: &'static str,
    /// The kernel client, or the initiator.
    pub client: Option<String>,
    pub since: Timestamp,
    pub unpublished: bool,
}

impl From<&Holder> for HolderSummary {
    fn from(holder: &Holder) -> Self {
        Self {
            node: holder.node.clone(),
            user: holder.user.clone(),
            role: holder.role,
            transport: if holder.is_guest() { "iscsi" } else { "krbd" },
            client: holder.initiator.clone().or(holder.address.map(|address| address.to_string())),
            since: holder.since,
            unpublished: holder.revoked || holder.fenced,
        }
    }
}

/// The record of the volume or snapshot whose image this is.
pub(super) fn record_of(image: &ImageRef) -> Result<Option<Record>> {
    ask_record(image)?()
}

fn ask_record(image: &ImageRef) -> Result<impl Pending<Option<Record>>> {
    let [likely, other] = match image.name.starts_with(Journal::Snapshots.default_prefix()) {
        true => [Journal::Snapshots, Journal::Volumes],
        false => [Journal::Volumes, Journal::Snapshots],
    };
    let asked = trailing_uuid(&image.name).map(|uuid| likely.ask(&image.pool, uuid).map(|first| (uuid, first)));
    let (asked, is_own) = (asked.transpose()?, |record: &Record| record.image == image.name);
    Ok(move || {
        let Some((uuid, first)) = asked else { return Ok(None) };
        match first()?.filter(is_own) {
            None => Ok(other.read(&image.pool, uuid)?.filter(is_own)),
            found => Ok(found),
        }
    })
}

pub(super) fn images(session: &Session) -> Result<Vec<ImageRef>> {
    progress(format_args!("listing the images of cluster {:?}", session.cluster.id));
    Ok(session.pools()?.iter().map(|pool| pool.images_from("")).collect::<Result<Vec<_>>>()?.concat())
}

/// Waits for the last first, since the others have mostly come by then.
fn answers<T>(questions: impl Iterator<Item = Result<impl Pending<T>>>) -> Result<Vec<T>> {
    let pending: Vec<_> = questions.collect::<Result<_>>()?;
    let mut answers: Vec<T> = pending.into_iter().rev().map(|answer| answer()).collect::<Result<_>>()?;
    answers.reverse();
    Ok(answers)
}

impl Stock {
    pub fn read(image: &ImageRef) -> Result<Option<Self>> {
        Self::ask(image)?()
    }

    fn ask(image: &ImageRef) -> Result<impl Pending<Option<Self>>> {
        let (header, record) = (image.ask_header()?, ask_record(image)?);
        Ok(|| {
            let Some(header) = header().if_exists()? else { return Ok(None) };
            // One damaged record must not hide all the others.
            let (record, attachment) = match record() {
                Err(error) if error.errno.is_none() => (None, Err(error)),
                record => (record?, attachment::Record::in_header(&header)),
            };
            Ok(Some(Self { image: image.clone(), header, record, attachment }))
        })
    }

    /// With their usage. All the reads are under way at once.
    fn read_batch(images: &[ImageRef]) -> Result<Vec<(Self, Option<u64>)>> {
        let stocks: Vec<Self> = answers(images.iter().map(Self::ask))?.into_iter().flatten().collect();
        let usage = answers(stocks.iter().map(|stock| stock.image.ask_allocated(&stock.header)))?;
        Ok(stocks.into_iter().zip(usage).collect())
    }

    fn summary(&self, session: &Session, used: Option<u64>) -> Result<Summary> {
        let (image, record) = (&self.image, self.record.as_ref());
        let own_id = record.map(|record| session.id_of(&image.pool, record));
        let source = record.and_then(|record| source_of(session, &image.pool, record)).map(|id| id.to_string());
        Ok(Summary {
            journal: record.map_or(Journal::Volumes, |record| record.journal),
            name: record.map_or(&image.name, |record| &record.name).clone(),
            id: own_id.map_or_else(|| format!("{}:{image}", session.cluster.id), |id| id.to_string()),
            cluster: session.cluster.id.clone(),
            image: image.to_string(),
            size: self.header.size,
            used,
            created: self.header.created,
            holders: self.attachment.iter().flat_map(|record| &record.holders).map(Into::into).collect(),
            parent: source.or(record.and_then(|record| record.content_source.clone())),
            group: record.and_then(|record| record.group.clone()),
            encryption: record.and_then(|record| record.kms.clone()),
            problem: match &self.attachment {
                Ok(attachment) => problem_of(attachment, image, self.header.features).if_exists()?.flatten(),
                Err(error) => Some(error.message.clone()),
            },
        })
    }
}

/// The clusters that a command covers.
#[derive(Clone, Default)]
pub struct Scope {
    pub cluster: Option<String>,
}

impl Controller {
    pub(super) fn clusters_in(&self, scope: &Scope) -> Result<Vec<Arc<Cluster>>> {
        let config = self.catalog.config();
        if scope.cluster.is_some() || config.clusters.len() < 2 {
            return Ok(vec![config.cluster(scope.cluster.as_deref())?]);
        }
        // An entry that is there for ceph-csi alone has no key. If none has, the first says so.
        let with_key: Vec<_> =
            config.clusters.iter().filter(|cluster| Caller::Plugin.has_key(cluster)).cloned().collect();
        Ok(if with_key.is_empty() { config.clusters.clone() } else { with_key })
    }

    pub(super) fn in_each<T>(&self, scope: &Scope, work: impl Fn(&Session) -> Result<Vec<T>>) -> Result<Vec<T>> {
        let mut all = Vec::new();
        for cluster in self.clusters_in(scope)? {
            all.extend(self.catalog.with_session(&cluster, &Caller::Plugin, &work)?);
        }
        Ok(all)
    }

    /// Volumes and snapshots, by name.
    pub fn inventory(&self, scope: &Scope) -> Result<Vec<Summary>> {
        let mut all = self.in_each(scope, |session| {
            let mut images = images(session)?;
            images.retain(|image| trailing_uuid(graph::owner_of_intermediate(&image.name)).is_some());
            let batches: Vec<_> = images.chunks(BATCH).map(Stock::read_batch).collect::<Result<_>>()?;
            let stocks: Vec<&(Stock, Option<u64>)> = batches.iter().flatten().collect();
            let found = in_parallel(&stocks, |&(stock, used)| {
                Ok(Some((stock.record.is_some().then(|| stock.summary(session, *used)).transpose()?, stock)))
            })?;
            let by_link: HashMap<_, _> =
                found.iter().map(|entry| ((entry.1.image.pool.id(), entry.1.image.id.clone()), entry)).collect();
            // ceph-csi does not record a volume's source, so that is the image's parent, or its intermediate's.
            let parent_of = |stock: &Stock| {
                let parent = stock.header.parent.as_ref()?;
                by_link.get(&(parent.pool, parent.id.clone())).copied()
            };
            let linked = |stock: &Stock, own: &str| {
                let (summary, parent) = parent_of(stock)?;
                let source = summary.as_ref().or_else(|| parent_of(parent)?.0.as_ref())?;
                (source.parent.as_deref() != Some(own)).then(|| source.id.clone())
            };
            let complete = |(summary, stock): &(Option<Summary>, &Stock)| {
                let (summary, is_ours) = (summary.clone()?, stock.record.as_ref()?.instance.is_some());
                let parent = summary.parent.clone().or_else(|| linked(stock, &summary.id).filter(|_| !is_ours));
                Some(Summary { parent, ..summary })
            };
            Ok(found.iter().filter_map(complete).collect())
        })?;
        all.sort_by(|one, other| (&one.name, &one.id).cmp(&(&other.name, &other.id)));
        Ok(all)
    }

    /// One volume, with its usage even if it has no object map, and the context that it should be registered with.
    pub fn describe(&self, id: &VolumeId) -> Result<(Summary, Strings)> {
        self.with_volume(id, |session, volume| {
            let gone = || error!(NotFound, "volume {id} has just been deleted.");
            let (image, stock) = (&volume.image, Stock::read(&volume.image)?.ok_or_else(gone)?);
            let used = image.ask_allocated(&stock.header)?()?.map_or_else(|| image.inspect()?.allocated(), Ok)?;
            let summary = stock.summary(session, Some(used))?;
            let info = volume
                .record
                .as_ref()
                .map(|record| VolumeInfo::new(session, image, &stock.header, record))
                .transpose()?;
            Ok((summary, info.unwrap_or_default().context))
        })
    }
}
