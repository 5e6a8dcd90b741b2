package conformance

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/backend"
)

// This file has what the checks of a [backend.Lister] work with.

const (
	// bulkCallers write many records at once, so that a store which batches its calls is done soon.
	bulkCallers = 64
	// maxPages ends a listing that would go on for ever.
	maxPages = 10_000
	// cleanUpTime is for deleting a check's records, which is also done after the check's context has ended.
	cleanUpTime = time.Minute
)

var errNoLister = fmt.Errorf("%w: the store is not a backend.Lister", errNotApplicable)

func (e *env) canList() bool {
	_, ok := e.client(0).(backend.Lister)
	return ok
}

func ifLister(check func(context.Context, *env) error) func(context.Context, *env) error {
	return func(ctx context.Context, e *env) error {
		if !e.canList() {
			return errNoLister
		}
		return check(ctx, e)
	}
}

// listScript returns a script that writes with the TTL Forever, on the only key of a new list.
func (e *env) listScript(ctx context.Context) *script { return e.scriptOn(ctx, e.newKey()+"/id") }

// scriptOn returns a script that writes with the TTL Forever. Its record is deleted after the check.
func (e *env) scriptOn(ctx context.Context, key string) *script {
	e.deleteLater(key)
	return &script{ctx: ctx, env: e, key: key, ttl: backend.Forever}
}

func (e *env) deleteLater(key string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.lasting = append(e.lasting, key)
}

// deleteLasting deletes the records that would never expire, whether the check has passed or not.
func (e *env) deleteLasting(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTime)
	defer cancel()
	e.mu.Lock()
	defer e.mu.Unlock()
	err := inBulk(len(e.lasting), func(i int) error {
		// Most of these records have the value filler. For any other, the answer tells the value.
		current, err := e.client(i).Delete(ctx, e.lasting[i], filler)
		if current != nil {
			_, err = e.client(i).Delete(ctx, e.lasting[i], current)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("deleting the records under %s, which do not expire: %w", e.namespace, err)
	}
	return nil
}

// filler is the value of records that matter only for their keys.
var filler = []byte("filler")

// inBulk calls fn for each number below n, and returns the first failure.
func inBulk(n int, fn func(i int) error) error {
	var taken atomic.Int64
	return together(min(n, bulkCallers), func(int) error {
		for {
			i := int(taken.Add(1)) - 1
			if i >= n {
				return nil
			}
			if err := fn(i); err != nil {
				return err
			}
		}
	})
}

// A pageFunc gives the page of one list at a cursor.
type pageFunc func(cursor string) (keys []string, next string, err error)

// pagesOf reads a list through a client, which must be a Lister.
func pagesOf(ctx context.Context, client backend.Store, list string) pageFunc {
	return func(cursor string) ([]string, string, error) { return client.(backend.Lister).List(ctx, list, cursor) }
}

// allKeys returns the keys of all pages, sorted, and each of them once.
func allKeys(page pageFunc) ([]string, error) {
	var all []string
	cursor := ""
	for range maxPages {
		keys, next, err := page(cursor)
		if err != nil {
			return nil, err
		}
		all = append(all, keys...)
		if next == "" {
			slices.Sort(all)
			return slices.Compact(all), nil
		}
		cursor = next
	}
	return nil, fmt.Errorf("the list has not ended after %d pages", maxPages)
}

// listed expects the script's key in its list, and no other key.
func (s *script) listed(when string) { s.expectList(when, []string{s.key}) }

// notListed expects the list of the script's key to be empty.
func (s *script) notListed(when string) { s.expectList(when, nil) }

// listedIf expects the script's key in its list exactly if its record was written with the TTL Forever.
func (s *script) listedIf(when string, ttl time.Duration) {
	if ttl == backend.Forever {
		s.listed(when)
	} else {
		s.notListed(when)
	}
}

func (s *script) expectList(when string, want []string) {
	list, _ := backend.ListOf(s.key)
	s.expect("List "+when, nil, func(c backend.Store) ([]byte, error) {
		got, err := allKeys(pagesOf(s.ctx, c, list))
		if err == nil && !slices.Equal(got, want) {
			err = fmt.Errorf("got %q, and should get %q", got, want)
		}
		return nil, err
	})
}
