package zk

import (
	"bytes"
	"testing"
	"time"
)

func FuzzNode(f *testing.F) {
	for _, seed := range [][]byte{newNode("", []byte("v"), time.Hour).encode(), append([]byte{nodeVersion}, bytes.Repeat([]byte{0xff}, headerSize)...), {nodeVersion}, nil} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		n, err := decodeNode("", data, nil)
		if err == nil && (n.ttl < 0 || len(n.value) == 0 || !bytes.HasPrefix(data, n.encode()[:1+guardSize]) || !bytes.Equal(n.value, data[headerSize:])) {
			t.Errorf("%x was read as %+v", data, n)
		}
	})
}
