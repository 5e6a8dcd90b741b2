package inbox

import (
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"slices"
	"strings"
)

// This file makes marks on MySQL, and finds out which of them are new.

const (
	claimIDSize = 16

	// listLimit is the most hashes in one statement, which keeps that under 200 KiB.
	listLimit = 1000
)

func (m *mysql) claim(ctx context.Context, tx *sql.Tx, by owner, hash []byte, with mark) (claim, error) {
	marked, p, err := m.claimHashes(ctx, tx, by, hash, func([]byte) []byte { return with.column() })
	return claim{first: len(marked) > 0, pending: p}, err
}

func (m *mysql) claimAll(ctx context.Context, tx *sql.Tx, by owner, hashes []byte, b bindings) (marked []byte, _ pending, _ error) {
	return m.claimHashes(ctx, tx, by, hashes, b.column)
}

func (m *mysql) claimHashes(ctx context.Context, tx *sql.Tx, by owner, hashes []byte, fingerprintOf func(hash []byte) []byte) (marked []byte, _ pending, _ error) {
	request := mysqlRequest{tx: tx}
	if by == ownedByInbox {
		var err error
		request, err = m.firstRequest(ctx, tx)
		if err != nil {
			return nil, pending{}, err
		}
	}
	id := random(claimIDSize)
	for part := range slices.Chunk(hashes, listLimit*sha256.Size) {
		ofPart, err := request.insertMarks(ctx, part, id, fingerprintOf)
		if err != nil {
			return nil, pending{}, err
		}
		marked = append(marked, ofPart...)
	}
	p, err := m.prepareCommit(ctx, tx, hashes, marked, id)
	return marked, p, err
}

// prepareCommit follows the claim with this id, which has marked some of hashes. The others were duplicates.
func (m *mysql) prepareCommit(ctx context.Context, tx *sql.Tx, hashes, marked, id []byte) (p pending, err error) {
	p.ownMark = hasHash(marked[:min(len(marked), sha256.Size)]) + ` AND claim_id = ` + literal(id)
	if len(marked) == len(hashes) {
		return p, nil
	}
	p.unconfirmed, err = m.awaitsStandby(ctx, tx)
	if p.unconfirmed && err == nil && len(marked) == 0 { // a commit waits only if its transaction has written
		err = m.writeScratchMark(ctx, tx)
	}
	return p, err
}

// insertMarks returns those of hashes that had no mark. An INSERT says only how many those are, so they get the claim's random id.
func (r *mysqlRequest) insertMarks(ctx context.Context, hashes, id []byte, fingerprintOf func(hash []byte) []byte) (marked []byte, err error) {
	var rows []string
	timeAndID := `, UTC_TIMESTAMP(6), ` + literal(id) + `, `
	for hash := range slices.Chunk(hashes, sha256.Size) {
		rows = append(rows, `(`+literal(hash)+timeAndID+literal(fingerprintOf(hash))+`)`)
	}
	// Unlike that of ON DUPLICATE KEY UPDATE, this statement's count does not depend on the driver's clientFoundRows.
	r.add(`INSERT IGNORE INTO dedup_inbox (key_hash, claimed_at, claim_id, fingerprint) VALUES ` + strings.Join(rows, ", "))

	// The insert has locked these rows already. A read without locks might not see them, and would fix the work's snapshot.
	read := `SELECT ` + classicPlan + ` key_hash, claim_id, ROW_COUNT() FROM ` + marksOf(hashes) + ` LOCK IN SHARE MODE`
	var hash, claimID sql.RawBytes
	var inserted, found int
	err = r.send(ctx, read, []any{&hash, &claimID, &inserted}, func() {
		found++
		if bytes.Equal(claimID, id) {
			marked = append(marked, hash...)
		}
	})
	// IGNORE also passes over a row that fails for another reason, such as a missing partition. That is no duplicate.
	// And a table whose primary key has further columns takes a second mark for a key.
	if err == nil && (found != len(rows) || len(marked) != inserted*sha256.Size) {
		err = errors.New("the table dedup_inbox has refused, changed or repeated a mark; compare it with inbox.MySQLSchema()")
	}
	return marked, err
}

// marksOf returns a FROM and a WHERE that look up each hash by itself. For an IN the server may scan
// a small table, also with FORCE INDEX, and would then lock other keys' marks and wait for their work.
func marksOf(hashes []byte) string {
	if len(hashes) == sha256.Size {
		return `dedup_inbox FORCE INDEX (PRIMARY) WHERE ` + hasHash(hashes)
	}
	var selects []string
	for hash := range slices.Chunk(hashes, sha256.Size) {
		selects = append(selects, `SELECT `+literal(hash)+` AS wanted`)
	}
	return `(` + strings.Join(selects, " UNION ALL ") + `) AS hashes STRAIGHT_JOIN dedup_inbox FORCE INDEX (PRIMARY) WHERE key_hash = wanted`
}
