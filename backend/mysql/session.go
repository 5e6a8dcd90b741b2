package mysql

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"
)

// This file has the statements that surround those of a transaction.

// These settings are numbers on some servers and words on others. An Aurora reader has only the second on.
const (
	isReadOnly       = `CONCAT(@@GLOBAL.read_only) NOT IN ('0', 'OFF')`
	isInnoDBReadOnly = `CONCAT(@@GLOBAL.innodb_read_only) NOT IN ('0', 'OFF')`
)

// checkWritable fails on a read-only server, and so ends a request before that has done anything. It adds 1 to
// the largest integer there, which overflows. The server's own check is not enough, because it lets a privileged user write.
const checkWritable = `SET @dedup_writable = ~0 + (` + isReadOnly + ` OR ` + isInnoDBReadOnly + `)`

// lockWaitSeconds is the least that MySQL allows. By default one locked row would hold up a whole batch for 50 s.
const lockWaitSeconds = "1"

type setting struct{ name, value string }

// settings apply while a transaction runs. The server cannot limit a setting to one transaction,
// so the session's own values are saved first and restored afterwards.
var settings = []setting{
	{"innodb_lock_wait_timeout", lockWaitSeconds},
	// By default a client that froze between two statements would keep its rows locked for 8 hours.
	{"wait_timeout", "5"},
	// These two protect people who type SQL by hand. They would cut a read short, and refuse the purge.
	{"sql_select_limit", "1000000"},
	{"sql_safe_updates", "0"},
	// Otherwise a COMMIT or ROLLBACK may begin another transaction, or close the connection.
	// AND NO CHAIN NO RELEASE would prevent that too, but Vitess cannot parse it.
	{"completion_type", "'NO_CHAIN'"},
}

var (
	configureSession = checkWritable + "," + joinEach(settings, ",", func(s setting) string {
		return "@dedup_" + s.name + " = @@SESSION." + s.name + ", SESSION " + s.name + " = " + s.value
	})
	restoreSession = "SET " + joinEach(settings, ",", func(s setting) string { return "SESSION " + s.name + " = @dedup_" + s.name })

	// A stricter isolation also locks the gaps between rows, where other batches want to insert.
	opening = []string{configureSession, `SET TRANSACTION ISOLATION LEVEL READ COMMITTED`, `START TRANSACTION`}

	// A COMMIT counts only if the statement after it has run too, for the reason that [ownConn.execText] gives.
	committing  = []string{`COMMIT`, restoreSession}
	rollingBack = []string{`ROLLBACK`, restoreSession}
)

// The rest of this file finds the transactions that the store has given up on, but that the server is still running. See
// [sqlstore.Slots].
//
// While a commit waits for a semi-synchronous replica, the server keeps its connection even after the client
// has closed it. The same holds for a retry that waits for that commit's rows.

const (
	// A tag is a comment before each statement of a transaction. It identifies the transaction in the server's list of sessions.
	tagStart, tagEnd = `/* dedup `, ` */`
	// Every user may list their own sessions.
	listTags = `SELECT CONCAT(SUBSTRING_INDEX(info, '` + tagEnd + `', 1), '` + tagEnd + `'), NULL
		FROM information_schema.processlist WHERE info LIKE '` + tagStart + `%'`
)

func newTag() string { return tagStart + rand.Text() + tagEnd }

func withTag(tag string, statements []string) []string {
	tagged := make([]string, len(statements))
	for i, statement := range statements {
		tagged[i] = tag + " " + statement
	}
	return tagged
}

// runningTags returns the tags of the statements that the server is running.
// If the server refuses to list its sessions, it returns none, since the store would otherwise stop for good.
func (s *Store) runningTags(ctx context.Context, _ []string) ([]string, error) {
	conn, err := s.db.Conn(ctx)
	if err != nil {
		return nil, err
	}
	// The connection is not reused. If this primary has lost its replica, only a new connection can find its successor.
	defer discard(conn)
	results, err := query(ctx, conn, listTags)
	if err != nil && !isServerError(err) {
		return nil, err
	}
	if len(results) == 0 {
		return nil, nil
	}
	return slices.Collect(maps.Keys(results[0])), nil
}
