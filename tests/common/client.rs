//! A blocking CSI client.

use std::{collections::BTreeMap, sync::LazyLock, time::Duration};

use tokio::runtime::Runtime;
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};

use super::{
    MIB, PASSPHRASE,
    wire::{
        controller_client::ControllerClient,
        group_controller_client::GroupControllerClient,
        identity_client::IdentityClient,
        node_client::NodeClient,
        snapshot_metadata_client::SnapshotMetadataClient,
        volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume},
        *,
    },
};

pub type Mode = volume_capability::access_mode::Mode;
pub type Answer<T> = Result<T, Status>;
pub type Strings = BTreeMap<String, String>;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub fn strings(pairs: &[(&str, &str)]) -> Strings {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

pub fn filesystem(kind: &str, mode: Mode, flags: &[&str]) -> VolumeCapability {
    let mount = MountVolume {
        fs_type: kind.into(),
        mount_flags: flags.iter().map(|flag| flag.to_string()).collect(),
        ..Default::default()
    };
    VolumeCapability {
        access_mode: Some(AccessMode { mode: mode.into() }),
        access_type: Some(AccessType::Mount(mount)),
    }
}

pub fn block(mode: Mode) -> VolumeCapability {
    VolumeCapability { access_type: Some(AccessType::Block(BlockVolume {})), ..filesystem("", mode, &[]) }
}

pub fn bytes(required_bytes: i64) -> Option<CapacityRange> {
    Some(CapacityRange { required_bytes, limit_bytes: 0 })
}

pub fn from_snapshot(id: &str) -> Option<VolumeContentSource> {
    let source = volume_content_source::SnapshotSource { snapshot_id: id.into() };
    Some(VolumeContentSource { r#type: Some(volume_content_source::Type::Snapshot(source)) })
}

pub fn from_volume(id: &str) -> Option<VolumeContentSource> {
    let source = volume_content_source::VolumeSource { volume_id: id.into() };
    Some(VolumeContentSource { r#type: Some(volume_content_source::Type::Volume(source)) })
}

/// What an orchestrator keeps about a volume.
#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    pub id: String,
    pub size: i64,
    pub context: Strings,
    pub secrets: Strings,
    pub capability: VolumeCapability,
    /// What ControllerPublishVolume returned.
    pub published: Strings,
}

impl Volume {
    pub fn registered(id: &str) -> Self {
        Self {
            id: id.into(),
            size: 0,
            context: Strings::new(),
            secrets: Strings::new(),
            capability: filesystem("", Mode::SingleNodeWriter, &[]),
            published: Strings::new(),
        }
    }

    pub fn used_as(&self, capability: VolumeCapability) -> Self {
        Self { capability, ..self.clone() }
    }

    pub fn with_context(&self, context: &[(&str, &str)]) -> Self {
        Self { context: strings(context), ..self.clone() }
    }

    pub fn with_secrets(&self, secrets: &Strings) -> Self {
        Self { secrets: secrets.clone(), ..self.clone() }
    }

    pub fn uuid(&self) -> &str {
        &self.id[self.id.len() - 36..]
    }

    pub fn image(&self) -> String {
        format!("{}/{}", self.context["pool"], self.context["imageName"])
    }
}

#[derive(Clone)]
pub struct Client {
    endpoint: String,
    timeout: Duration,
}

macro_rules! calls {
    ($($service:ident . $call:ident ($request:ty) -> $response:ty;)*) => {
        impl Client {$(
            pub fn $call(&self, request: $request) -> Answer<$response> {
                RUNTIME.block_on(async { Ok($service::new(self.connect().await?).$call(request).await?.into_inner()) })
            }
        )*}
    };
}

calls! {
    IdentityClient.probe(ProbeRequest) -> ProbeResponse;
    IdentityClient.get_plugin_info(GetPluginInfoRequest) -> GetPluginInfoResponse;
    IdentityClient.get_plugin_capabilities(GetPluginCapabilitiesRequest) -> GetPluginCapabilitiesResponse;
    GroupControllerClient.group_controller_get_capabilities(GroupControllerGetCapabilitiesRequest) -> GroupControllerGetCapabilitiesResponse;
    GroupControllerClient.create_volume_group_snapshot(CreateVolumeGroupSnapshotRequest) -> CreateVolumeGroupSnapshotResponse;
    GroupControllerClient.delete_volume_group_snapshot(DeleteVolumeGroupSnapshotRequest) -> DeleteVolumeGroupSnapshotResponse;
    GroupControllerClient.get_volume_group_snapshot(GetVolumeGroupSnapshotRequest) -> GetVolumeGroupSnapshotResponse;
    ControllerClient.controller_get_capabilities(ControllerGetCapabilitiesRequest) -> ControllerGetCapabilitiesResponse;
    ControllerClient.create_volume(CreateVolumeRequest) -> CreateVolumeResponse;
    ControllerClient.delete_volume(DeleteVolumeRequest) -> DeleteVolumeResponse;
    ControllerClient.controller_publish_volume(ControllerPublishVolumeRequest) -> ControllerPublishVolumeResponse;
    ControllerClient.controller_unpublish_volume(ControllerUnpublishVolumeRequest) -> ControllerUnpublishVolumeResponse;
    ControllerClient.validate_volume_capabilities(ValidateVolumeCapabilitiesRequest) -> ValidateVolumeCapabilitiesResponse;
    ControllerClient.list_volumes(ListVolumesRequest) -> ListVolumesResponse;
    ControllerClient.create_snapshot(CreateSnapshotRequest) -> CreateSnapshotResponse;
    ControllerClient.delete_snapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse;
    ControllerClient.list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse;
    ControllerClient.controller_expand_volume(ControllerExpandVolumeRequest) -> ControllerExpandVolumeResponse;
    ControllerClient.get_capacity(GetCapacityRequest) -> GetCapacityResponse;
    ControllerClient.get_snapshot(GetSnapshotRequest) -> GetSnapshotResponse;
    ControllerClient.controller_get_volume(ControllerGetVolumeRequest) -> ControllerGetVolumeResponse;
    ControllerClient.controller_modify_volume(ControllerModifyVolumeRequest) -> ControllerModifyVolumeResponse;
    NodeClient.node_get_info(NodeGetInfoRequest) -> NodeGetInfoResponse;
    NodeClient.node_stage_volume(NodeStageVolumeRequest) -> NodeStageVolumeResponse;
    NodeClient.node_unstage_volume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse;
    NodeClient.node_publish_volume(NodePublishVolumeRequest) -> NodePublishVolumeResponse;
    NodeClient.node_unpublish_volume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse;
    NodeClient.node_expand_volume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse;
    NodeClient.node_get_volume_stats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse;
}

impl Client {
    /// Every call in every test holds the plugin to its promise of an answer within 45 s.
    pub fn new(endpoint: String) -> Self {
        Self { endpoint, timeout: Duration::from_secs(45) }
    }

    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Like Nomad, opens a connection for each call.
    async fn connect(&self) -> Answer<Channel> {
        let endpoint = Endpoint::from_shared(self.endpoint.clone()).unwrap().timeout(self.timeout);
        endpoint
            .connect_timeout(Duration::from_secs(5))
            .connect()
            .await
            .map_err(|error| Status::unknown(format!("{error:?}")))
    }

    pub fn is_up(&self) -> bool {
        self.probe(ProbeRequest {}).is_ok()
    }

    pub fn node_id(&self) -> String {
        self.node_get_info(NodeGetInfoRequest {}).unwrap().node_id
    }

    pub fn create(&self, name: &str) -> Answer<Volume> {
        self.create_with(name, |_| {})
    }

    pub fn create_with(&self, name: &str, change: impl FnOnce(&mut CreateVolumeRequest)) -> Answer<Volume> {
        let mut request = CreateVolumeRequest {
            name: name.into(),
            capacity_range: bytes(64 * MIB),
            volume_capabilities: vec![filesystem("", Mode::SingleNodeWriter, &[])],
            ..Default::default()
        };
        change(&mut request);
        let (secrets, capability) =
            (request.secrets.clone(), request.volume_capabilities.first().cloned().unwrap_or_default());
        let volume = self.create_volume(request)?.volume.unwrap();
        Ok(Volume {
            id: volume.volume_id,
            size: volume.capacity_bytes,
            context: volume.volume_context,
            secrets,
            capability,
            published: Strings::new(),
        })
    }

    pub fn create_using(&self, name: &str, parameters: &[(&str, &str)]) -> Answer<Volume> {
        self.create_with(name, |request| request.parameters = strings(parameters))
    }

    pub fn create_encrypted(&self, name: &str, kms: &str) -> Answer<Volume> {
        self.create_with(name, |request| {
            request.parameters = strings(&[("encrypted", "true"), ("encryptionKMSID", kms)]);
            request.secrets = strings(&[("encryptionPassphrase", PASSPHRASE)]);
        })
    }

    pub fn restore(&self, name: &str, snapshot: &str) -> Answer<Volume> {
        self.create_with(name, |request| request.volume_content_source = from_snapshot(snapshot))
    }

    pub fn copy(&self, name: &str, source: &Volume) -> Answer<Volume> {
        self.create_with(name, |request| {
            (request.volume_content_source, request.secrets) = (from_volume(&source.id), source.secrets.clone())
        })
    }

    pub fn modify(&self, volume: &Volume, limits: &[(&str, &str)]) -> Answer<()> {
        let (volume_id, secrets) = (volume.id.clone(), volume.secrets.clone());
        self.controller_modify_volume(ControllerModifyVolumeRequest {
            volume_id,
            secrets,
            mutable_parameters: strings(limits),
        })
        .map(drop)
    }

    pub fn delete(&self, volume: &Volume) -> Answer<()> {
        self.delete_volume(DeleteVolumeRequest { volume_id: volume.id.clone(), secrets: volume.secrets.clone() })
            .map(drop)
    }

    pub fn snapshot(&self, name: &str, volume: &Volume) -> Answer<Snapshot> {
        let request = CreateSnapshotRequest {
            name: name.into(),
            source_volume_id: volume.id.clone(),
            secrets: volume.secrets.clone(),
            ..Default::default()
        };
        Ok(self.create_snapshot(request)?.snapshot.unwrap())
    }

    pub fn snapshot_group(&self, name: &str, volumes: &[&Volume]) -> Answer<VolumeGroupSnapshot> {
        let request = CreateVolumeGroupSnapshotRequest {
            name: name.into(),
            source_volume_ids: volumes.iter().map(|volume| volume.id.clone()).collect(),
            secrets: volumes.iter().flat_map(|volume| volume.secrets.clone()).collect(),
            ..Default::default()
        };
        Ok(self.create_volume_group_snapshot(request)?.group_snapshot.unwrap())
    }

    /// Each message's capacity and blocks: the allocated ones, or those that have changed since `base`.
    pub fn blocks(
        &self,
        id: &str,
        base: Option<&str>,
        starting_offset: i64,
        max_results: i32,
    ) -> Answer<Vec<(i64, Vec<BlockMetadata>)>> {
        RUNTIME.block_on(async {
            let (mut client, mut messages, secrets) =
                (SnapshotMetadataClient::new(self.connect().await?), Vec::new(), Strings::new());
            if let Some(base) = base {
                let (base_snapshot_id, target_snapshot_id) = (base.into(), id.into());
                let request = GetMetadataDeltaRequest {
                    base_snapshot_id,
                    target_snapshot_id,
                    starting_offset,
                    max_results,
                    secrets,
                };
                let mut stream = client.get_metadata_delta(request).await?.into_inner();
                while let Some(message) = stream.message().await? {
                    messages.push((message.volume_capacity_bytes, message.block_metadata));
                }
            } else {
                let request =
                    GetMetadataAllocatedRequest { snapshot_id: id.into(), starting_offset, max_results, secrets };
                let mut stream = client.get_metadata_allocated(request).await?.into_inner();
                while let Some(message) = stream.message().await? {
                    messages.push((message.volume_capacity_bytes, message.block_metadata));
                }
            }
            Ok(messages)
        })
    }

    pub fn drop_snapshot(&self, id: &str) -> Answer<()> {
        self.delete_snapshot(DeleteSnapshotRequest { snapshot_id: id.into(), ..Default::default() }).map(drop)
    }

    pub fn expand(&self, volume: &Volume, size: i64) -> Answer<i64> {
        let request = ControllerExpandVolumeRequest {
            volume_id: volume.id.clone(),
            capacity_range: bytes(size),
            secrets: volume.secrets.clone(),
            ..Default::default()
        };
        Ok(self.controller_expand_volume(request)?.capacity_bytes)
    }

    pub fn validate(&self, volume: &Volume, parameters: &[(&str, &str)]) -> Answer<ValidateVolumeCapabilitiesResponse> {
        self.validate_volume_capabilities(ValidateVolumeCapabilitiesRequest {
            volume_id: volume.id.clone(),
            volume_context: volume.context.clone(),
            volume_capabilities: vec![volume.capability.clone()],
            parameters: strings(parameters),
            secrets: volume.secrets.clone(),
            ..Default::default()
        })
    }

    pub fn volume_ids(&self) -> Answer<Vec<String>> {
        let entries = self.list_volumes(ListVolumesRequest::default())?.entries;
        Ok(entries.into_iter().map(|entry| entry.volume.unwrap().volume_id).collect())
    }

    pub fn attach(&self, volume: &Volume, node_id: &str) -> Answer<Volume> {
        let request = ControllerPublishVolumeRequest {
            volume_id: volume.id.clone(),
            node_id: node_id.into(),
            volume_capability: Some(volume.capability.clone()),
            volume_context: volume.context.clone(),
            secrets: volume.secrets.clone(),
            readonly: false,
        };
        Ok(Volume { published: self.controller_publish_volume(request)?.publish_context, ..volume.clone() })
    }

    /// Without secrets, as Nomad sends it.
    pub fn detach(&self, volume: &Volume, node_id: &str) -> Answer<()> {
        let request = ControllerUnpublishVolumeRequest {
            volume_id: volume.id.clone(),
            node_id: node_id.into(),
            ..Default::default()
        };
        self.controller_unpublish_volume(request).map(drop)
    }

    pub fn stage_at(&self, volume: &Volume, staging: &str) -> Answer<()> {
        let request = NodeStageVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: staging.into(),
            volume_capability: Some(volume.capability.clone()),
            secrets: volume.secrets.clone(),
            volume_context: volume.context.clone(),
            publish_context: volume.published.clone(),
        };
        self.node_stage_volume(request).map(drop)
    }

    pub fn unstage_at(&self, volume: &Volume, staging: &str) -> Answer<()> {
        self.node_unstage_volume(NodeUnstageVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: staging.into(),
        })
        .map(drop)
    }

    pub fn publish_at(&self, volume: &Volume, staging: &str, target: &str, readonly: bool) -> Answer<()> {
        let request = NodePublishVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: staging.into(),
            target_path: target.into(),
            volume_capability: Some(volume.capability.clone()),
            volume_context: volume.context.clone(),
            readonly,
            ..Default::default()
        };
        self.node_publish_volume(request).map(drop)
    }

    pub fn unpublish_at(&self, volume: &Volume, target: &str) -> Answer<()> {
        self.node_unpublish_volume(NodeUnpublishVolumeRequest {
            volume_id: volume.id.clone(),
            target_path: target.into(),
        })
        .map(drop)
    }

    pub fn expand_at(&self, volume: &Volume, path: &str, size: i64) -> Answer<i64> {
        let request = NodeExpandVolumeRequest {
            volume_id: volume.id.clone(),
            volume_path: path.into(),
            capacity_range: bytes(size),
            ..Default::default()
        };
        Ok(self.node_expand_volume(request)?.capacity_bytes)
    }

    pub fn stats_at(&self, volume: &Volume, path: &str) -> Answer<NodeGetVolumeStatsResponse> {
        self.node_get_volume_stats(NodeGetVolumeStatsRequest {
            volume_id: volume.id.clone(),
            volume_path: path.into(),
            ..Default::default()
        })
    }
}

/// Repeats a call for as long as the plugin says that its work, or someone else's, is still going on.
pub fn patiently<T>(mut call: impl FnMut() -> Answer<T>) -> Answer<T> {
    // One key derivation can take a minute on a busy emulated CPU, and a first stage makes several.
    for _ in 0..8 {
        match call() {
            Err(status) if matches!(status.code(), Code::Aborted | Code::DeadlineExceeded) => {
                eprintln!("repeating after: {}", status.message())
            }
            answer => return answer,
        }
    }
    call()
}
