package inbox

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"fmt"
)

// This file keeps "done before" true across a failover to a semi-synchronous replica.
//
// A primary can show a mark that no replica has. With the wait point AFTER_COMMIT it does so during every
// commit. With AFTER_SYNC it does so after a restart, which completes the commits that were waiting.
// So a duplicate writes too, and commits. The binary log is sent in order, so a replica that
// has acknowledged the duplicate's commit has the mark as well.

// awaitsStandby uses SHOW because a SELECT would fail on a server without the plugin.
func (mysql) awaitsStandby(ctx context.Context, tx *sql.Tx) (awaits bool, err error) {
	err = eachRow(ctx, tx, `SHOW GLOBAL VARIABLES LIKE 'rpl_semi_sync_%_enabled'`, func(name, value []byte) {
		switch string(name) {
		case "rpl_semi_sync_master_enabled", "rpl_semi_sync_source_enabled": // MySQL 8.0.26 renamed it
			awaits = awaits || string(value) == "ON"
		}
	})
	return awaits, err
}

// writeScratchMark adds a mark that is no key's, and deletes it. A rollback to a savepoint would
// take it out of the binary log too, and leave the commit nothing to wait for.
func (m mysql) writeScratchMark(ctx context.Context, tx *sql.Tx) error {
	hash := random(sha256.Size)
	if _, err := m.insertMarks(ctx, tx, hash, random(claimIDSize), bindings{}.column); err != nil {
		return err
	}
	_, err := m.exec(ctx, tx, fmt.Sprintf(`DELETE `+classicPlan+` FROM dedup_inbox WHERE key_hash = x'%x'`, hash))
	if mysqlNumberOf(err) == "1142" {
		return nil // A user who only claims need not have the right to delete. Purge takes this mark like any other.
	}
	return err
}
