package dedup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/param"
)

// Open returns a Guard on the store that url names, such as "memory://" or
// "redis://localhost:6379?namespace=shop". It reaches the store or fails.
//
// Durations in the URL override those in opts. If both name a namespace, it must
// be the same one. To change the store without forgetting a key, see [WithPrevious].
func Open(ctx context.Context, url string, opts ...Option) (*Guard, error) {
	u, err := backend.ParseURL(url)
	if err != nil {
		return nil, err
	}
	config, err := newConfig(opts, u.Params)
	if err != nil {
		return nil, err
	}
	previous, err := takePrevious(u, config, opts)
	if err != nil {
		return nil, err
	}
	store, err := openStore(ctx, u, config)
	if err != nil {
		return nil, err
	}
	owned := []backend.Store{store}
	if previous != nil {
		config.previous, err = openStore(ctx, previous, config)
		if err != nil {
			return nil, errors.Join(ofPrevious(err), store.Close())
		}
		owned = append(owned, config.previous)
	}
	g := newGuard(store, config)
	g.owned = owned
	// Credentials may be good for the server, and not for this namespace.
	if err := g.Ping(ctx); err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

// takePrevious removes the parameter "previous" from u, and returns its URL without the Guard's parameters, or nil.
func takePrevious(u *backend.URL, current config, opts []Option) (*backend.URL, error) {
	text, isMoving := u.Params[param.Previous]
	if !isMoving {
		return nil, nil
	}
	delete(u.Params, param.Previous)
	previous, err := backend.ParseURL(text)
	if err != nil {
		return nil, ofPrevious(err)
	}
	// The processes that have only the previous store get this configuration from its URL.
	before, err := newConfig(opts, previous.Params)
	_, hasOwnPrevious := previous.Params[param.Previous]
	switch {
	case err != nil:
		return nil, ofPrevious(err)
	case current.previous != nil:
		return nil, invalid("there is a previous store both in code and in the URL")
	case hasOwnPrevious:
		return nil, invalid("the previous URL has a previous of its own; finish one move before the next")
	case before.Namespace != current.Namespace:
		return nil, invalid("the namespace is %q, but %q in the previous URL, whose records would not be found", current.Namespace, before.Namespace)
	case isSameStore(previous, u):
		return nil, invalid("the previous URL names the same store as the new one")
	}
	previous.MustExist = true // With a mistyped URL, the move would miss every record.
	return previous, nil
}

func isSameStore(a, b *backend.URL) bool {
	if a.Scheme == "sqlite" && b.Scheme == "sqlite" {
		return isSameFile(a.Path, b.Path)
	}
	return reflect.DeepEqual(a, b) && a.Scheme != "memory" // Each memory store is one of its own.
}

func isSameFile(a, b string) bool {
	fileA, errA := os.Stat(a)
	fileB, errB := os.Stat(b)
	if errA != nil || errB != nil {
		return filepath.Clean(a) == filepath.Clean(b)
	}
	return os.SameFile(fileA, fileB)
}

func ofPrevious(err error) error { return fmt.Errorf("%w (this is about the previous store)", err) }

func openStore(ctx context.Context, u *backend.URL, config config) (backend.Store, error) {
	opening, cancel := context.WithTimeout(ctx, config.Timeout)
	defer cancel()
	store, err := u.Open(opening, config.logger)
	switch {
	case err == nil || errors.Is(err, ErrInvalid):
		return store, err
	case ctx.Err() != nil:
		return nil, fmt.Errorf("%w: %w", ctx.Err(), err)
	default:
		return nil, lease.Unavailable(err)
	}
}

func closeAll(stores []backend.Store) (err error) {
	for _, store := range stores {
		err = errors.Join(err, store.Close())
	}
	return err
}
