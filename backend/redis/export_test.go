package redis

import "github.com/dedup/dedup/backend/internal/batchtest"

func (s *Store) Send() batchtest.Send { return s.send }
