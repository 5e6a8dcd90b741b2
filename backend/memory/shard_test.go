package memory

import (
	"testing"
	"time"
)

func TestKeysWithOneHashStayApart(t *testing.T) {
	keys := []string{"a", "b", "c"}
	for _, removed := range keys {
		s := &newTable(len(keys)).shards[0]
		for _, key := range keys {
			s.insert(key, 7, []byte("of "+key), 0, time.Hour)
		}
		s.remove(s.find(removed, 7))
		for _, key := range keys {
			if r := s.find(key, 7); (r == nil) != (key == removed) || r != nil && string(r.value) != "of "+key {
				t.Errorf("without %s, the key %s has %+v", removed, key, r)
			}
		}
		s.clear()
	}
}
