package redis

import (
	"maps"
	"slices"
	"sync"
)

// A table is a map that only grows, and is safe for concurrent use.
type table[K comparable, V any] struct {
	mu      sync.RWMutex
	entries map[K]V
}

func (t *table[K, V]) get(key K) (value V, ok bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	value, ok = t.entries[key]
	return value, ok
}

func (t *table[K, V]) getOrAdd(key K, create func() V) V {
	if value, ok := t.get(key); ok {
		return value
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries == nil {
		t.entries = map[K]V{}
	}
	if _, ok := t.entries[key]; !ok {
		t.entries[key] = create()
	}
	return t.entries[key]
}

func (t *table[K, V]) values() []V {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.Collect(maps.Values(t.entries))
}
