package redis

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/record"
)

// otherNodeWait limits the wait for a namespace's own keys on a cluster, where their node may be down.
const otherNodeWait = 250 * time.Millisecond

// A namespace is the keys with one prefix. The processes that share it share a few
// keys of the store's own, which have that prefix too, since an ACL may allow no other.
type namespace struct {
	store  *Store
	prefix string
	// indexed is set while some of its records may have their expiry in an index. A sweeper then runs.
	indexed atomic.Bool
}

// flag stands while some process is restoring records.
func (n *namespace) flag() string { return n.prefix + "restoring" }

// notice stands while the namespace has an index.
func (n *namespace) notice() string { return n.prefix + "expiries" }

func prefixOf(key string) string {
	// Each run of the conformance suite makes up new namespaces, which nobody would sweep again.
	const ofConformance, ofOtherKeys = "conformance-", "dedup:"
	if strings.HasPrefix(key, ofConformance) {
		return ofConformance
	}
	if prefix, ok := record.PrefixIn(key); ok {
		return string(prefix)
	}
	return ofOtherKeys
}

func (s *Store) namespaceOf(key string) *namespace {
	prefix := prefixOf(key)
	return s.namespaces.getOrAdd(prefix, func() *namespace { return &namespace{store: s, prefix: prefix} })
}

// namespacesOf appends the namespaces of a batch to found. There is nearly always one.
func (s *Store) namespacesOf(ops []*storekit.Op, found []*namespace) []*namespace {
	for _, op := range ops {
		prefix := prefixOf(op.Key)
		if !slices.ContainsFunc(found, func(n *namespace) bool { return n.prefix == prefix }) {
			found = append(found, s.namespaceOf(op.Key))
		}
	}
	return found
}

// enter finds out what other processes have left in a namespace. It returns errRestoring while one has its flag up.
func (l *life) enter(ctx context.Context, n *namespace) error {
	if _, ok := l.unflagged.get(n); ok {
		return nil
	}
	replies, err := n.store.runShared(ctx, []any{"get", n.flag()}, []any{"get", n.notice()})
	if err != nil {
		return err
	}
	if _, hasIndex := replies[1].(string); hasIndex {
		n.useIndex()
	}
	if _, isFlagged := replies[0].(string); isFlagged && l.restoration != nil {
		return errRestoring
	}
	l.unflagged.getOrAdd(n, func() struct{} { return struct{}{} })
	return nil
}

func (s *Store) raiseFlags(ctx context.Context, namespaces []*namespace) {
	var commands [][]any
	for _, n := range namespaces {
		commands = append(commands, []any{"set", n.flag(), "1", "px", millis(flagTTL)})
	}
	_, _ = s.runShared(ctx, commands...) // it is better to restore without a flag than not at all
}

// runShared runs commands on a namespace's own keys. The calls can do without those, so one that the server
// refuses has that error for its reply. On a cluster the same goes for a node that does not answer.
func (s *Store) runShared(ctx context.Context, commands ...[]any) (replies []any, err error) {
	if s.cluster == nil {
		replies = s.runAll(ctx, commands)
		if err, _ := replies[0].(error); err != nil && !isReply(err) {
			return nil, err
		}
		return replies, nil
	}
	brief, cancel := context.WithTimeout(ctx, otherNodeWait)
	defer cancel()
	replies, err = interruptible(brief, func() ([]any, error) { return s.runAll(brief, commands), nil })
	if err != nil {
		replies = slices.Repeat([]any{err}, len(commands))
	}
	return replies, ctx.Err()
}

// runAll runs commands in one round trip to each of their servers, and returns the reply or error of each.
func (s *Store) runAll(ctx context.Context, commands [][]any) []any {
	pipe := s.client.Pipeline()
	sent := make([]*goredis.Cmd, len(commands))
	for i, args := range commands {
		sent[i] = pipe.Do(ctx, args...)
	}
	_, _ = pipe.Exec(ctx)
	replies := make([]any, len(commands))
	for i, command := range sent {
		replies[i] = replyOf(command)
	}
	return replies
}
