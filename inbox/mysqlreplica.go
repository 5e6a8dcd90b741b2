package inbox

import (
	"context"
	"crypto/sha256"
	"database/sql"
)

// This file keeps "done before" true across a failover to a semi-synchronous replica.
//
// A primary can show a mark that no replica has. With the wait point AFTER_COMMIT it does so during every
// commit. With AFTER_SYNC it does so after a restart, which completes the commits that were waiting.
// So a duplicate writes too, and commits. The binary log is sent in order, so a replica that
// has acknowledged the duplicate's commit has the mark as well.

// awaitsStandby reads the server's setting each time, since an operator may change it. It remembers only the setting's name.
func (m *mysql) awaitsStandby(ctx context.Context, tx *sql.Tx) (awaits bool, err error) {
	if name := m.semiSyncSwitch.Load(); name != nil {
		var value string
		err := tx.QueryRowContext(ctx, `SELECT @@GLOBAL.`+*name).Scan(&value)
		if mysqlNumberOf(err) != "1193" { // which says that this server has no such variable
			return isOn(value), err
		}
		m.semiSyncSwitch.Store(nil)
	}
	// SHOW costs as much as seven other statements, but it also works on a server without the plugin.
	var name, value string
	err = eachRow(ctx, tx, `SHOW GLOBAL VARIABLES LIKE 'rpl_semi_sync_%_enabled'`, []any{&name, &value}, func() {
		switch name {
		case "rpl_semi_sync_master_enabled", "rpl_semi_sync_source_enabled": // MySQL 8.0.26 renamed it, and no server has both
			awaits = isOn(value)
			m.semiSyncSwitch.Store(new(name))
		}
	})
	return awaits, err
}

// isOn takes a setting that is a number in some answers and a word in others.
func isOn(setting string) bool { return setting != "0" && setting != "OFF" }

// writeScratchMark adds a mark that is no key's, and deletes it. A rollback to a savepoint would
// take it out of the binary log too, and leave the commit nothing to wait for.
func (m *mysql) writeScratchMark(ctx context.Context, tx *sql.Tx) error {
	hash := random(sha256.Size)
	request := mysqlRequest{tx: tx}
	if _, err := request.insertMarks(ctx, hash, random(claimIDSize), bindings{}.column); err != nil {
		return err
	}
	_, err := m.exec(ctx, tx, `DELETE `+classicPlan+` FROM dedup_inbox WHERE `+hasHash(hash))
	if mysqlNumberOf(err) == "1142" {
		return nil // A user who only claims need not have the right to delete. Purge takes this mark like any other.
	}
	return err
}
