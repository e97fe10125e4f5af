//! A table of threads, in which a lookup costs no more as there are more.

use std::collections::BTreeSet;
use std::hash::Hash;

use rustc_hash::FxHashMap;

/// It gives its values in order of id, so nothing depends on the hash.
pub struct IdMap<K, V> {
    values: FxHashMap<K, Box<V>>,
    ids: BTreeSet<K>,
}

impl<K, V> Default for IdMap<K, V> {
    fn default() -> Self {
        Self { values: FxHashMap::default(), ids: BTreeSet::new() }
    }
}

impl<K: Copy + Hash + Ord, V> IdMap<K, V> {
    pub fn len(&self) -> usize {
        self.values.len()
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn contains_key(&self, id: &K) -> bool {
        self.values.contains_key(id)
    }

    #[inline]
    pub fn get(&self, id: &K) -> Option<&V> {
        self.values.get(id).map(|it| &**it)
    }

    #[inline]
    pub fn get_mut(&mut self, id: &K) -> Option<&mut V> {
        self.values.get_mut(id).map(|it| &mut **it)
    }

    pub fn insert(&mut self, id: K, value: V) {
        self.ids.insert(id);
        self.values.insert(id, Box::new(value));
    }

    pub fn remove(&mut self, id: &K) -> Option<V> {
        self.ids.remove(id);
        self.values.remove(id).map(|it| *it)
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = &V> {
        self.ids.iter().map(|id| &*self.values[id])
    }
}

impl<K: Copy + Hash + Ord, V> FromIterator<(K, V)> for IdMap<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut map = Self::default();
        entries.into_iter().for_each(|(id, value)| map.insert(id, value));
        map
    }
}
