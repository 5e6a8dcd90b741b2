package mysql

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"
)

// This file finds the transactions that the store has given up on, and the server has not.
//
// While a commit waits for a semi-synchronous replica, the server keeps its connection, also after
// the client has closed it, and so it does for a retry that waits for that commit's rows.

const (
	// A tag is a comment before each statement of one transaction, by which the server's list of sessions shows it.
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
	// Only a new connection finds the successor of a primary that has lost its replica.
	defer func() { _ = s.discard(conn, nil) }()
	results, err := query(ctx, conn, listTags)
	if err != nil && codeOf(err) == 0 {
		return nil, err
	}
	if len(results) == 0 {
		return nil, nil
	}
	return slices.Collect(maps.Keys(results[0])), nil
}
