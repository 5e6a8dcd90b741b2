package redis

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/backend/internal/listing"
)

const (
	// membersPerScan makes a page of about 64 * 32 = 2,048 keys.
	membersPerScan = 32
	// membersPerImitatedScan is for miniredis. Its cursors are mere offsets, so a scan skips a member whenever an earlier
	// one leaves the set. With this count, a list of up to about 60,000 keys needs no cursor.
	membersPerImitatedScan = 1024
	// maxListWait limits a List whose context has no deadline, so that a dead connection is not kept for ever.
	maxListWait = time.Minute
	// pruneEvery is how often a listing takes a second round trip, to remove the members whose record someone has deleted by hand.
	pruneEvery = 30 * time.Second

	// listScript takes sets, a cursor for each, and a count. Its SREM changes nothing, but a replica refuses it,
	// and a replica that has not synced would show an empty list. A full server allows it.
	listScript = `local tried = redis.pcall('SREM', KEYS[1], '')
if type(tried) == 'table' then return {err = tried.err:gsub('^@.-: %-', '')} end
local pages = {}
for i, set in ipairs(KEYS) do pages[i] = redis.call('SSCAN', set, ARGV[i], 'COUNT', ARGV[#ARGV]) end
return pages`

	// pruneScript takes a set and some of its members, and answers with those that it has removed.
	pruneScript = `local gone = {}
for i = 2, #KEYS do
if redis.call('PTTL', KEYS[i]) == -2 then redis.call('SREM', KEYS[1], KEYS[i]) gone[#gone+1] = KEYS[i] end
end
return gone`
)

// List implements [backend.Lister]. A page takes one round trip to each primary.
func (s *Store) List(ctx context.Context, list, cursor string) (keys []string, next string, err error) {
	return listing.Read(ctx, s.background, "redis", list, func(ctx context.Context) (page listing.Page, err error) {
		l, err := s.resumeListScan(list, cursor)
		if err != nil {
			return page, err
		}
		if err := s.readPageInTime(ctx, l); err != nil {
			return page, err
		}
		for _, sc := range l.scans {
			page.Keys = append(page.Keys, sc.keys...)
		}
		page.Next = l.cursor()
		return page, nil
	})
}

func (s *Store) resumeListScan(list, cursor string) (listScan, error) {
	if cursor == "" {
		return newListScan(list, s.takeTurnToPrune(list)), nil
	}
	l, ok := parseCursor(list, cursor)
	if !ok {
		return listScan{}, invalid("the cursor is none that List has given")
	}
	return l, nil
}

// takeTurnToPrune reports true for the first listing of a list, and then once in each pruneEvery.
func (s *Store) takeTurnToPrune(list string) bool {
	prunedAt := s.prunedAt.getOrAdd(list, func() *atomic.Pointer[time.Time] { return new(atomic.Pointer[time.Time]) })
	last, now := prunedAt.Load(), time.Now()
	if last != nil && now.Sub(*last) < pruneEvery {
		return false
	}
	return prunedAt.CompareAndSwap(last, &now)
}

// readPageInTime is readPage, but returns as soon as ctx ends, also with a client that ignores contexts.
func (s *Store) readPageInTime(ctx context.Context, l listScan) error {
	ctx, cancel := context.WithTimeout(ctx, maxListWait)
	defer cancel()
	_, err := interruptible(ctx, func() (struct{}, error) { return struct{}{}, s.readPage(ctx, l) })
	if err != nil && s.cluster != nil && s.background.Err() == nil {
		s.cluster.ReloadState(s.background) // a primary may have a successor
	}
	return err
}

// readPage advances each scan of a listing, on all primaries at once.
func (s *Store) readPage(ctx context.Context, l listScan) error {
	scansOf := map[*primary][]*setScan{}
	for _, sc := range l.scans {
		p, err := s.primaryOf(ctx, sc.key)
		if err != nil {
			return explain(err)
		}
		scansOf[p] = append(scansOf[p], sc)
	}
	var wg sync.WaitGroup
	failures := make(chan error, len(scansOf))
	for p, scans := range scansOf {
		wg.Go(func() {
			if err := p.readPage(ctx, listScan{prunes: l.prunes, scans: scans}); err != nil {
				failures <- p.explain(err)
			}
		})
	}
	wg.Wait()
	close(failures)
	return <-failures
}

// readPage advances scans whose sets are all on this primary. Like any read, it fails while the server is being restored.
func (p *primary) readPage(ctx context.Context, l listScan) error {
	key := l.scans[0].key
	p.keepPolling(key, pollEvery)
	before, err := p.viewForSending(ctx)
	if err != nil {
		return err
	}
	if err := before.awaitNewCalls(ctx, []*namespace{p.store.namespaceOf(key)}); err != nil {
		return err
	}
	for _, sc := range l.scans {
		sc.moveTo(before.incarnation)
	}
	sent := time.Now()
	if err := p.scanSets(ctx, l.scans, before.scanCount()); err != nil {
		return err
	}
	if l.prunes {
		p.prune(ctx, l.scans)
	}
	if err := p.checkIncarnation(ctx, before.incarnation); err != nil {
		return err
	}
	p.store.rememberListed(before.incarnation, sent, l.scans)
	return nil
}

// scanCount returns the COUNT for SSCAN. A server that withholds INFO is taken for a real one, which a large page would block.
func (v *view) scanCount() int {
	isImitation := v.info != nil && v.info["redis_version"] == ""
	if isImitation {
		return membersPerImitatedScan
	}
	return membersPerScan
}

// scanSets runs one SSCAN on each set. They share a script, unless the sets may be on different shards.
func (p *primary) scanSets(ctx context.Context, scans []*setScan, count int) error {
	s := p.store
	if s.cluster == nil && !s.sharded.Load() && !s.opts.DisableBatching {
		reply := replyOf(p.client.Do(ctx, listCommand(count, scans...)...))
		if err, _ := reply.(error); !isCrossSlot(err) {
			return readScans(reply, scans...)
		}
		s.sharded.Store(true)
	}
	commands := make([][]any, len(scans))
	for i, sc := range scans {
		commands[i] = listCommand(count, sc)
	}
	var failure error
	for i, reply := range runAllOn(ctx, p.client, commands) {
		if err, _ := reply.(error); s.cluster != nil && isAsk(err) {
			// The set's slot is being moved. No cursor is sure to hold on the other node, so the set is read whole.
			scans[i].cursor = scanEdge
			reply = replyOf(s.cluster.Do(ctx, listCommand(math.MaxInt32/16, scans[i])...))
		}
		failure = cmp.Or(failure, readScans(reply, scans[i]))
	}
	return failure
}

func listCommand(count int, scans ...*setScan) []any {
	args := []any{"eval", listScript, len(scans)}
	for _, sc := range scans {
		args = append(args, setOf(sc.key))
	}
	for _, sc := range scans {
		args = append(args, sc.cursor)
	}
	return append(args, count)
}

// readScans gives each scan its part of the reply to listScript.
func readScans(reply any, scans ...*setScan) error {
	if err, failed := reply.(error); failed {
		return err
	}
	pages, _ := reply.([]any)
	if len(pages) != len(scans) {
		return unexpectedReply(reply)
	}
	for i, sc := range scans {
		page, _ := pages[i].([]any)
		if len(page) != 2 {
			return unexpectedReply(pages[i])
		}
		sc.cursor = fmt.Sprint(page[0])
		sc.keys = keysIn(page[1])
	}
	return nil
}

// keysIn returns the keys of the records that a reply names.
func keysIn(reply any) (keys []string) {
	names, _ := reply.([]any)
	for _, name := range names {
		text, _ := name.(string)
		if key, ok := keyOf(text); ok && namesList(key) {
			keys = append(keys, key)
		}
	}
	return keys
}

// prune removes the keys that have no record, from the page and from their sets. After a failure they wait for the next turn.
func (p *primary) prune(ctx context.Context, scans []*setScan) {
	scans = slices.DeleteFunc(slices.Clone(scans), func(sc *setScan) bool { return len(sc.keys) == 0 })
	commands := make([][]any, len(scans))
	for i, sc := range scans {
		commands[i] = []any{"eval", pruneScript, 1 + len(sc.keys), setOf(sc.key)}
		for _, key := range sc.keys {
			commands[i] = append(commands[i], nameOf(key))
		}
	}
	for i, reply := range runAllOn(ctx, p.client, commands) {
		gone := keysIn(reply)
		scans[i].keys = slices.DeleteFunc(scans[i].keys, func(key string) bool { return slices.Contains(gone, key) })
	}
}
