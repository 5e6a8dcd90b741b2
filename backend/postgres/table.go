package postgres

import (
	"context"
	_ "embed"
	"fmt"

	"github.com/dedup/dedup/internal/pgsafe"
)

// The schema is part of the stored format.
//
//go:embed schema.sql
var schema string

// createSchema takes a lock, since IF NOT EXISTS alone fails when two run it at once.
// It then looks again, since CREATE INDEX would wait for all writers even with nothing to do.
func (s *Store) createSchema(ctx context.Context) error {
	_, err := s.pool.Exec(ctx, `DO $$ BEGIN
		PERFORM pg_advisory_xact_lock(hashtext('dedup_records'));
		IF to_regclass('dedup_records') IS NULL OR to_regclass('dedup_fences') IS NULL THEN `+schema+pgsafe.CloseToAPI("dedup_records, dedup_fences")+` END IF;
	END $$`)
	if err != nil {
		return fmt.Errorf("creating the table dedup_records: %w", err)
	}
	return nil
}

const (
	purgeBatch = 1000

	// With SKIP LOCKED, purgers share the work, and never wait for a call.
	purgeExpired = `DELETE FROM dedup_records WHERE key = ANY (ARRAY (
		SELECT key FROM dedup_records WHERE expires_at <= now() ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))`
)

// purge deletes some expired rows, and reports whether there may be more.
func (s *Store) purge(ctx context.Context) (more bool) {
	tag, err := s.pool.Exec(ctx, purgeExpired, purgeBatch)
	// Under a strict default isolation, a purger fails when it meets a row that has just changed.
	return tag.RowsAffected() == purgeBatch || codeOf(err) == serializationFailure
}
