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

// restartFlag stands for the grace after a restart, for the sake of processes that start then.
func (n *namespace) restartFlag() string { return n.prefix + "restarted" }

// notice stands while the namespace has an index. It holds the time of the next scan, or the word draining.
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

// enter finds out what other processes have left in a namespace. It returns errRestoring while a flag is up.
func (v *view) enter(ctx context.Context, n *namespace) error {
	l := v.life
	if _, ok := l.unflagged.get(n); ok {
		return nil
	}
	commands := [][]any{{"get", n.notice()}, {"get", n.flag()}, {"get", n.restartFlag()}}
	if v.eviction == evictsVolatile {
		// This process may exit before its sweeper has run.
		commands = append(commands, []any{"set", n.notice(), scanNow, "nx"})
	}
	replies, err := n.store.runShared(ctx, commands...)
	if err != nil {
		return err
	}
	stands := func(i int) bool {
		_, isValue := replies[i].(string)
		return isValue
	}
	if stands(0) {
		n.useIndex()
	}
	// A process that knew the earlier life has had its own grace.
	if l.restoration != nil && (stands(1) || stands(2) && !l.isSuccessor) {
		return errRestoring
	}
	l.unflagged.getOrAdd(n, func() struct{} { return struct{}{} })
	return nil
}

func (s *Store) announceRestart(ctx context.Context) {
	for _, n := range s.namespaces.values() {
		_, _ = s.runShared(ctx, []any{"set", n.restartFlag(), "1", "nx", "px", millis(grace)}) // as in raiseFlags
	}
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
		if err, _ := replies[0].(error); err != nil && !isRefusal(err) {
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
