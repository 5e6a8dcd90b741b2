package mysql

// The rest of this file is for those who change the package.
//
// # The stored format
//
// A record is a row of dedup_records, with expires_at in UTC. schema.sql has the tables. A listed record
// expires at 9999-01-01, for the reason that list.go gives.
//
// A row whose value is NULL holds no record, and has an expiry in the past. The same is true of the row with the key
// -<connection id>. Each batch writes that row, so that its commit waits for the disk and the replica.
//
// A fence is the greater of its counter plus one and the server's time in microseconds. The counter is
// the row of dedup_fences whose slot is the key's CRC-32 (IEEE) modulo 1,024.
