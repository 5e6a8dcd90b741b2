package mysql

// The rest of this file is for those who change the package.
//
// # The two ways to answer
//
// Any batch can be answered by a transaction (batch.go), which depends on no setting of its session (session.go).
// On a pool of the store's own (conn.go), a batch whose calls are all likely to write first tries one statement (shortcut.go).
//
// # The stored format
//
// A record is a row of dedup_records, with expires_at in UTC. schema.sql has the tables. A listed record
// expires at 9999-01-01, for the reason that list.go gives.
//
// A row whose value is NULL holds no record, and has an expiry in the past. The same is true of the row with the key
// -<connection id>. Each transaction writes that row, so that its commit waits for the disk and the replica.
//
// A fence is the greater of its counter plus one and the server's time in microseconds. The counter is
// the row of dedup_fences whose slot is the key's CRC-32 (IEEE) modulo 1,024.
