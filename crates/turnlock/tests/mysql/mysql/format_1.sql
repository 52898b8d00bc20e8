-- A database as format 1 leaves it. Every later version must be able to use it, so never edit this file.
CREATE TABLE turnlock_entries (
  name VARBINARY(255) NOT NULL,
  ticket BIGINT UNSIGNED NOT NULL,
  id CHAR(36) CHARACTER SET ascii COLLATE ascii_bin NOT NULL,
  created_at DATETIME(6) NOT NULL,
  expires_at DATETIME(6) NOT NULL,
  broken TINYINT(1) NOT NULL DEFAULT 0,
  record BLOB NOT NULL,
  PRIMARY KEY (name, ticket),
  UNIQUE KEY id (id)
) ENGINE = InnoDB COMMENT = 'turnlock format 1';

CREATE TABLE turnlock_counters (
  slot TINYINT UNSIGNED NOT NULL PRIMARY KEY,
  ticket BIGINT UNSIGNED NOT NULL
) ENGINE = InnoDB COMMENT = 'turnlock format 1';

-- The slot of the name. Its ticket is far ahead of any clock.
INSERT INTO turnlock_counters VALUES (115, 9000000000000003);

INSERT INTO turnlock_entries VALUES
  ('库存/42', 9000000000000001, '0b0e7a52-3f0c-4d0a-8a53-6f1d6f1c0001', '2020-01-01', '2999-01-01', 1,
   '{"v":1,"mode":"exclusive","label":"reindex","host":"web-1","user":"app","pid":41,"lease_ms":30000}'),
  ('库存/42', 9000000000000002, '0b0e7a52-3f0c-4d0a-8a53-6f1d6f1c0002', '2020-01-01', '2999-01-01', 0,
   '{"v":1,"mode":"shared","label":"report","host":"web-2","user":"app","pid":42,"lease_ms":30000}'),
  ('库存/42', 9000000000000003, '0b0e7a52-3f0c-4d0a-8a53-6f1d6f1c0003', '2020-01-01', '2999-01-01', 0,
   '{"v":1,"mode":"permit","permits":3,"label":"","host":"web-3","user":"app","pid":43,"lease_ms":30000}');
