//! One file for each rewrite. Its row is in the table of passes.

pub(crate) mod array_updates;
pub(crate) mod checksum_diffs;
pub(crate) mod checksum_updates;
pub(crate) mod kernel_reads;
pub(crate) mod own_reads;
pub(crate) mod packet_bytes;
pub(crate) mod packet_pulls;
pub(crate) mod task_ids;
pub(crate) mod task_name;
pub(crate) mod task_reads;
pub(crate) mod user_reads;
